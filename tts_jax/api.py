"""Text in, text out."""

import functools
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import jax
import jax.numpy as jnp

from tts_jax import hardware
from tts_jax.adapt.parameters import FullWeights
from tts_jax.checkpoints.checkpoint import Checkpoint
from tts_jax.drafters.base import Drafter, Weights
from tts_jax.drafters.pairing import drafter_for
from tts_jax.errors import InputError, naming, validated
from tts_jax.options import DEFAULT_MODEL, EngineOptions, GenerationOptions, SamplingOptions
from tts_jax.progress import Progress, silent
from tts_jax.runtime import defaults
from tts_jax.runtime.answer import Result
from tts_jax.runtime.assembly import WEIGHTLESS_DRAFTERS, assemble
from tts_jax.runtime.programs import Programs, enable_persistent_cache
from tts_jax.runtime.request import Request
from tts_jax.runtime.run import Run
from tts_jax.runtime.worker import Setup
from tts_jax.text.prompts import Record
from tts_jax.text.tokenizer import Prompt, Tokenizer

if TYPE_CHECKING:
    from tts_jax.checkpoints.adapters import SavedAdapter


def load(model: str | Path = DEFAULT_MODEL, *, progress: Progress = silent, **options: Any) -> "Engine":
    """Loads a target and its drafter.

    Args:
        model: A Hub id, which `@revision` may follow, or a folder.
        progress: Is told of loading and compiling.
        **options: The fields of `EngineOptions`, such as `drafter`, `dtype` and `adapt`.
    """
    engine = Engine(validated(EngineOptions, {"model": model, **options}), progress)
    jax.block_until_ready(engine.weights)
    return engine


class Engine:
    """A target with its drafter. It checks all that it can before it touches their weights.

    Attributes:
        decoder: The pure functions that this engine runs, in the shape that its planner starts from.
        tokenizer: The target's.
    """

    def __init__(
        self,
        options: EngineOptions,
        progress: Progress = silent,
        opened: Mapping[str, Checkpoint] | None = None,
    ) -> None:
        enable_persistent_cache()
        self.options, self._programs = options, Programs(progress)
        self._opened = dict(opened or {})
        self._last_run: Run | None = None

        self._target = self._open(options.model)
        target = self._target.language_model
        self.tokenizer = _tokenizer_of(self._target)
        name = options.drafter
        if name == "auto":
            name = defaults.PARTNERS.get(self._target.name.lower(), "ngram")
        self._drafter = None if name in WEIGHTLESS_DRAFTERS else self._open(name)
        self.drafter_name = self._drafter.name if self._drafter else name
        drafter = self._pair(self._drafter) if self._drafter else WEIGHTLESS_DRAFTERS[name]

        self.dtype = options.dtype or defaults.dtype_for(self._target.stored_dtype)
        device = defaults.for_device(self.dtype)
        self.batch_size = options.batch_size or device.batch_size
        self._device = device._replace(batch_size=self.batch_size)
        self._require_memory()

        self._saved = self._open_adapter()
        self.decoder, self._menu = assemble(
            options,
            self._device,
            target,
            drafter,
            self._saved.manifest.trains if self._saved else None,
        )
        self._int8_drafter = self._wants_int8_drafter()

    @functools.cached_property
    def weights(self) -> Weights:
        """The arrays that `decoder` takes, loaded on first use."""
        progress = self._programs.progress
        drafter = None
        if self._drafter:
            drafter = self._drafter.tensors(self.dtype, progress, int8=self._int8_drafter)
        adapter = self._saved.parameters(drafter) if self._saved and drafter else None
        return Weights(self._target.tensors(self.dtype, progress), drafter, adapter)

    @property
    def setup(self) -> Setup:
        return Setup(self.decoder, self._menu, self.weights, self._programs, self._device)

    @overload
    def generate(self, prompts: Prompt, **options: Any) -> Result: ...
    @overload
    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Result]: ...
    def generate(self, prompts: Any, **options: Any) -> Result | list[Result]:
        """Answers a text or a list of messages; given a list of either, returns a list.

        `options` are the fields of `GenerationOptions`, such as `temperature` and `seed`.
        """
        many = isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], Mapping))
        records = (
            [Record(p, origin=f"prompt {i}") for i, p in enumerate(prompts)] if many else [Record(prompts)]
        )
        events = self.run(self.prepare(records, validated(GenerationOptions, options)))
        results = [event for event in events if isinstance(event, Result)]
        return results if many else results[0]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Yields the pieces of the text that `generate` would return, as they are settled."""
        events = self.run(self.prepare([Record(prompt)], validated(GenerationOptions, options)))
        return (event for event in events if isinstance(event, str))

    def prepare(
        self, records: Sequence[Record], options: GenerationOptions, samples: int = 1
    ) -> list[Request]:
        """Checks and tokenises every prompt, and settles its settings. Needs no weights."""
        seed = secrets.randbits(32) if options.seed is None else options.seed
        shared = {**options.model_dump(), "seed": seed}
        requests = []
        for place, record in enumerate(records):
            with naming(record.origin):
                own = validated(GenerationOptions, {**shared, **record.options})
                request = self._request(record, place, own)
            requests += [request._replace(sample=sample) for sample in range(samples)]
        return requests

    def run(self, requests: Sequence[Request]) -> Iterator[str | Result]:
        """Yields each request's text, piece by piece, and then its result, in order."""
        self._last_run = Run(self.setup, self.tokenizer.backend, requests)
        return iter(self._last_run)

    def replace(self, **options: Any) -> "Engine":
        """An engine with some options of `load` changed, which shares the weights already loaded."""
        changed = validated(EngineOptions, {**self.options.model_dump(), **options})
        return Engine(changed, self._programs.progress, self._opened)

    def save_adapter(self, folder: str | Path) -> None:
        """Writes what the drafter learned during the latest call to a new folder."""
        from tts_jax.checkpoints import adapters  # Orbax takes a second to import.

        learner, adapter = self.decoder.learner, self._last_run and self._last_run.adapter
        if not (learner and learner.scope == "run" and adapter and self._drafter):
            raise InputError("there is no adapter to save; generate with adapt 'on' and scope 'run' first")
        parameters = {name: masters[0] for name, masters in adapter.parameters.items()}
        manifest = adapters.Manifest.describe(learner.trains, self._target, self._drafter)
        adapters.save(Path(folder).expanduser(), parameters, manifest)

    def _open(self, name: str) -> Checkpoint:
        if name not in self._opened:
            self._opened[name] = Checkpoint(name)
        return self._opened[name]

    def _pair(self, checkpoint: Checkpoint) -> Drafter:
        with naming(f"{checkpoint.name} cannot draft for {self._target.name}"):
            window, taps = self.options.drafter_window, self.options.drafter_taps
            drafter = drafter_for(self._target.language_model, checkpoint.model, window=window, taps=taps)
        # A drafter that reads features is usually published without a tokenizer.
        if checkpoint.source.has("tokenizer.json") or not drafter.taps:
            self.tokenizer.require_same_tokens(_tokenizer_of(checkpoint))
        return drafter

    def _open_adapter(self) -> "SavedAdapter | None":
        if not (self.options.adapter and self._drafter):
            return None
        from tts_jax.checkpoints.adapters import SavedAdapter

        return SavedAdapter.open(self.options.adapter.expanduser(), self._target, self._drafter)

    def _wants_int8_drafter(self) -> bool:
        learner = self.decoder.learner
        full = learner is not None and isinstance(learner.trains, FullWeights)
        if self.options.int8_drafter and full:
            raise InputError("int8_drafter cannot go with training or loading full weights")
        if self.options.int8_drafter is not None:
            return self.options.int8_drafter
        # An adapter that is saved or loaded belongs to the weights as published.
        exact = full or self.options.adapt == "on" or self.options.adapter or self._drafter is self._target
        return self._device.int8_drafter and not exact

    def _require_memory(self) -> None:
        pair = filter(None, (self._target, self._drafter))
        width = jnp.dtype(self.dtype).itemsize
        needs = {f"{each.name} in {self.dtype}": each.model.parameter_count * width for each in pair}
        hardware.require_memory(needs, "choose a smaller model, dtype or drafter")

    def _request(self, record: Record, place: int, options: GenerationOptions) -> Request:
        target, context = self._target, self._target.model.config.context_length
        tokens = self.tokenizer.encode(record.prompt, options, context)
        if max(tokens) >= target.model.config.vocab_size:
            raise InputError(f"the prompt has token {max(tokens)}, for which {target.name} has no embedding")
        sampling = {
            **defaults.SAMPLING,
            **target.sampling.model_dump(exclude_none=True),
            **options.model_dump(include=set(SamplingOptions.model_fields), exclude_none=True),
        }
        max_tokens = min(options.max_tokens, context - len(tokens))
        end_tokens = [] if options.ignore_eos else sorted(target.end_tokens | self.tokenizer.end_tokens)
        settings = {
            **sampling,
            "max_tokens": max_tokens,
            **options.model_dump(mode="json", include={"stop", "ignore_eos", "system", "thinking"}),
            "raw": options.raw or not self.tokenizer.has_template,
            **self._description,
        }
        assert options.seed is not None
        return Request(
            record=record,
            place=place,
            tokens=tokens,
            seed=options.seed,
            sampling=sampling,
            max_tokens=max_tokens,
            end_tokens=end_tokens,
            stop=options.stop,
            logprobs=options.logprobs,
            settings=settings,
        )

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        menu = self._menu

        def unless_planned(values: Iterable[int]) -> int | None:
            first, *others = set(values)
            return None if others else first

        return {
            "model": self._target.name,
            "model_commit": self._target.source.commit,
            "drafter": self.drafter_name,
            "drafter_commit": self._drafter.source.commit if self._drafter else None,
            "dtype": self.dtype,
            "verify": self.options.verify,
            "drafts": unless_planned(shape.drafts for shape in menu.shapes),
            "draft_length": unless_planned(shape.length for shape in menu.shapes),
            "nodes": unless_planned(shape.nodes for shape in menu.shapes),
            "stride": menu.stride,
            "adapt": {"on": True, "off": False, "auto": None}[menu.adapt],
        }


def _tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    return Tokenizer(checkpoint.name, checkpoint.source.path("tokenizer.json"))
