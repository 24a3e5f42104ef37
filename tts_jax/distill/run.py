"""A whole run of distillation, within a budget of time."""

import hashlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tts_jax.adapt.learner import Adapter, fresh_adapter
from tts_jax.api import Engine
from tts_jax.distill import students, texts, workspace
from tts_jax.distill.answers import Writer
from tts_jax.distill.labels import LabelStore, Teacher
from tts_jax.distill.lessons import Lesson, Lessons
from tts_jax.distill.texts import Text
from tts_jax.distill.training import Trainer
from tts_jax.drafters.base import Weights
from tts_jax.drafters.kinds import drafter_for, recognise
from tts_jax.errors import InputError, NumericalError
from tts_jax.jobs import version1
from tts_jax.loading import hardware
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.loading.export import as_published, write_checkpoint
from tts_jax.options import DistillOptions, EngineOptions
from tts_jax.system.progress import Progress

_SHARE_FOR_ANSWERS = 0.4
_TEXTS_IN_A_FILE = 64
_WARM_UP = 0.04
_SAVES = 10

# A drafter that is cut from a model has less to learn, and more to lose.
_LEARNING_RATES = {"dflash": 6e-4, "eagle3": 2e-3, "pard": 1e-4, "model": 1e-4}

# Muon costs about as much as two texts, and Adam much less than one.
_BATCH_SIZES = {"dflash": 1, "eagle3": 4, "pard": 1, "model": 1}

# Past their training length these were measured to gain from a window, and EAGLE-3 to lose by it.
_WINDOWED = ("dflash", "pard")


class Report(NamedTuple):
    """`acceptance_length` is an estimate on held-out texts, for one draft at temperature 1."""

    steps: int
    done: float
    loss: float
    acceptance_length: float

    def __str__(self) -> str:
        figures = f"loss {self.loss:.3f}, held-out acceptance length {self.acceptance_length:.2f}"
        return f"{self.done:.0%}, step {self.steps}: {figures}"


class Distillation:
    """It checks all that it can before it touches any weights, or writes any file."""

    def __init__(
        self,
        options: DistillOptions,
        progress: Progress,
        report: Callable[[Report | str], None],
        started: float,
    ) -> None:
        options = _settled(options)
        self._options, self._progress, self._report = options, progress, report
        self._deadline = started + 60 * options.minutes
        self._workspace = workspace.Workspace(options.output, _identity(options), options.resume)

        # The texts are only trained on, so no key of the generation config need stop a run.
        chosen = EngineOptions(
            model=options.model, drafter="none", dtype=options.dtype, generation_config="sampling"
        )
        earlier = self._workspace.identities
        self._target = Checkpoint.reopen(options.model, earlier.get(options.model))
        self._engine = Engine(chosen, progress, {options.model: self._target})
        self._base = (
            Checkpoint.reopen(options.base, earlier.get(options.base)) if options.base else self._target
        )
        if options.base:
            self._engine.tokenizer.require_same_tokens(self._base.name, self._base.tokenizer_file())
        student = recognise(students.student_config(options, self._target, self._base, mask=0))
        target = self._target.language_model
        self._teacher = Teacher(target, drafter_for(target, student).taps)

        self._given: list[Text] = []
        self._writer = None
        read = version1.reader(self._workspace.version)
        if options.texts and options.texts.is_dir():
            self._given = workspace.texts_of(
                options.texts, self._target.model.config.vocab_size, options.length
            )
        elif options.texts:
            self._given = texts.from_records(self._engine, read(options.texts, "text"), options.length)
        elif options.prompts:
            records = read(options.prompts, options.prompt_field)
            requests = texts.requests_for(self._engine, records, options)
            self._writer = Writer(self._engine, requests, options)
            if left_out := len(records) - len(requests):
                report(f"Left out {left_out} of {len(records)} prompts for filling --length {options.length}")
        else:
            self._writer = Writer(self._engine, None, options)
        if options.texts and len(self._given) < 2:
            raise InputError(f"{options.texts} holds too little text to train on some and to hold some out")

    def run(self) -> None:
        options, version = self._options, self._workspace.version
        store = LabelStore(
            self._teacher, self._engine.weights.target, options.length, options.kept_gib * 2**30
        )
        corpus = self._gather_texts(store)
        # Of the tokens that the texts use least, the last is the likeliest to be reserved.
        vocabulary = min(each.model.config.vocab_size for each in (self._target, self._base))
        uses = np.bincount(np.concatenate([text.tokens for text in corpus]), minlength=vocabulary)[
            :vocabulary
        ]
        config = students.student_config(
            options, self._target, self._base, int(vocabulary - 1 - uses[::-1].argmin())
        )

        if version > 1:
            config = students.fitted(config, self._base)

        student, target = recognise(config), self._target.language_model
        needs = {
            "the target": self._engine.budget.footprint(1, options.length).weights,
            "training the drafter": 20 * student.parameter_count,
        }
        hardware.require_memory(needs, "choose fewer layers or a smaller model")
        base = self._base.tensors(self._engine.dtype, self._progress, self._engine.mesh)
        trainer = Trainer(drafter_for(target, student), options.draft_length, version)
        lessons = Lessons(corpus, store, options, version)
        start = students.starting_tensors(
            student,
            self._base.model,
            base,
            [text.tokens for text in corpus],
            lessons.feature_sizes(),
            options.seed,
        )
        weights = Weights(self._engine.weights.target, start)

        adapter = self._train(trainer, weights, lessons)
        trained = as_published(student, trainer.learner.attach(weights, adapter.served).drafter_tensors)
        words = [] if trainer.drafter.taps else self._base.source.text_files()
        if options.kind in _WINDOWED and not options.base:
            config["drafter_window"] = window = 3 * options.length // 4
            if options.kind == "dflash" and version > 1:
                config |= students.sliding(window, student.config.num_hidden_layers)
        with workspace.publishing(options.output) as folder:
            write_checkpoint(folder, {**config, "dtype": self._engine.dtype}, trained, words)

    def _gather_texts(self, store: LabelStore) -> list[Text]:
        options, stored = self._options, self._workspace
        checkpoints = {options.model: self._target, options.base or options.model: self._base}
        stored.create({name: each.identity for name, each in checkpoints.items()})
        if self._writer is None:
            return self._given
        corpus = stored.read_texts()
        if not stored.has_checkpoint():
            now = time.monotonic()
            budget = max(_SHARE_FOR_ANSWERS * (self._deadline - now), 1e-3)
            with self._progress("Generating texts to train on") as advance:
                written = self._writer.write(self._teacher, len(corpus), now + budget)
                while group := list(itertools.islice(written, _TEXTS_IN_A_FILE)):
                    for text, labels in group:
                        store.keep(text.tokens, labels)
                        corpus.append(text)
                    stored.add_texts(corpus[-len(group) :])
                    before, now = now, time.monotonic()
                    advance((now - before) / budget)
        self._report(
            f"Training on {len(corpus):,} texts of {sum(len(x.tokens) for x in corpus):,} tokens in all"
        )
        return corpus

    def _train(self, trainer: Trainer, weights: Weights, lessons: Lessons) -> Adapter:
        """The learning rate follows the share of the time, or of the steps, that has been used."""
        options, exam = self._options, lessons.held_out()
        adapter = fresh_adapter(weights, learner=trainer.learner, batch=1)
        adapter, steps, done = self._workspace.restore(
            workspace.TrainingState(adapter, 0, 0.0), trainer.drafter.packing
        )
        rates = _LEARNING_RATES if self._workspace.version > 1 else _LEARNING_RATES | {"eagle3": 6e-4}
        peak, losses = options.learning_rate or rates[options.kind], []
        reserve, next_save = 0.0, done

        with self._progress(f"Training the {options.kind} drafter") as advance:
            advance(done)
            while done < 1:
                started = time.monotonic()
                rate = peak * min(max(done, 1e-3) / _WARM_UP, (1 + math.cos(math.pi * done)) / 2)
                adapter, loss = trainer.step(weights, adapter, lessons.taught(steps), np.float32(rate))
                losses.append(float(loss))
                steps, spent = steps + 1, time.monotonic() - started

                # The first step compiles, so its time is not taken from the schedule.
                left = self._deadline - 2 * reserve - started
                by_time = 1 if spent >= left else done + (1 - done) * spent / left * (reserve > 0)
                before, done = done, min(max(by_time, steps / (options.steps or math.inf)), 1)
                advance(done - before)
                if done >= min(next_save, 1):
                    started, next_save = time.monotonic(), done + 1 / _SAVES
                    self._save(
                        trainer, weights, adapter, exam, Report(steps, done, float(np.mean(losses)), 0)
                    )
                    reserve, losses = time.monotonic() - started, []
        return adapter

    def _save(
        self, trainer: Trainer, weights: Weights, adapter: Adapter, exam: Sequence[Lesson], report: Report
    ) -> None:
        if not math.isfinite(report.loss):
            raise NumericalError(
                f"the loss is not finite after {report.steps} steps; lower the learning rate"
            )
        self._workspace.save(
            workspace.TrainingState(adapter, report.steps, report.done), trainer.drafter.packing
        )
        lengths = [trainer.acceptance_length(weights, adapter, lesson) for lesson in exam]
        self._report(report._replace(acceptance_length=float(np.mean(lengths))))


def _settled(options: DistillOptions) -> DistillOptions:
    """With a batch size. A resumed run keeps the defaults that it began with."""
    defaults = {"batch_size": _BATCH_SIZES[options.kind], "draft_vocabulary": options.draft_vocabulary}
    earlier = workspace.settings_of(options.output) if options.resume else {}
    unset = defaults.keys() - options.model_dump(exclude_unset=True, exclude_none=True)
    return options.model_copy(update={key: earlier.get(key, defaults[key]) for key in unset})


def _identity(options: DistillOptions) -> dict[str, Any]:
    """What a resumed run must share with the one that it continues."""
    settings = options.model_dump(
        mode="json", exclude={"output", "minutes", "resume", "prompts", "texts", "kept_gib"}
    )
    source: Path | None = options.prompts or options.texts
    if source and source.is_file():
        return settings | {"input": hashlib.sha256(source.read_bytes()).hexdigest()[:16]}
    return settings | {"input": source and str(source.resolve())}
