"""Text in, text out."""

import concurrent.futures
import functools
import importlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import jax
from jax.experimental import multihost_utils

from tts_jax.adapt.parameters import FullWeights
from tts_jax.drafters.base import Weights
from tts_jax.errors import InputError, validated
from tts_jax.jobs.prompts import Record
from tts_jax.loading import buckets, hardware, meshes
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.loading.footprint import Budget
from tts_jax.loading.pair import Pair
from tts_jax.models import sharding
from tts_jax.ops.cpu import library
from tts_jax.options import DEFAULT_MODEL, EngineOptions, GenerationOptions
from tts_jax.serving.answer import Result
from tts_jax.serving.chat import Chat
from tts_jax.serving.executables import Executables
from tts_jax.serving.programs import Programs, enable_persistent_cache
from tts_jax.serving.request import Request, Requests
from tts_jax.serving.run import Means, Run
from tts_jax.serving.worker import Setup
from tts_jax.system import hosts
from tts_jax.system.progress import Progress, silent
from tts_jax.text.tokenizer import Prompt, Tokenizer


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
        mesh: None on one device.
        batch_size: The most prompts that it decodes at once.
    """

    def __init__(
        self,
        options: EngineOptions,
        progress: Progress = silent,
        opened: Mapping[str, Checkpoint] | None = None,
    ) -> None:
        self.options = options
        if hardware.on_cpu():
            # Compiling the kernels, once for a machine, need not wait for the first program.
            concurrent.futures.ThreadPoolExecutor(1).submit(library.load)
        with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
            # The tokenizer's library is imported while the Hub answers.
            other_thread.submit(importlib.import_module, "transformers")
            self.pair = pair = Pair(options, dict(opened or {}), on_cpu=hardware.on_cpu())
        self.decoder, self.dtype, self.drafter_name = pair.decoder, pair.dtype, pair.drafter_name
        self.tokenizer = Tokenizer(pair.target.name, pair.target.tokenizer_file(), options.chat_template)
        pair.require_same_tokens(self.tokenizer)

        self.budget = Budget.at_hand(pair, options.mesh)
        config, shape = pair.target.model.config, self.budget.shape
        self.budget.require(1, buckets.SMALLEST)
        self.mesh = meshes.build(shape, config)
        # Engines share the forms of the weights that they have in common, and no other form stays alive.
        forms = ((pair.target, pair.int8_target), (pair.drafter, pair.int8_drafter))
        self._held = [each.hold(pair.dtype, self.mesh, int8) for each, int8 in forms if each]
        learner = pair.decoder.learner
        alone = learner and learner.scope == "request" and isinstance(learner.trains, FullWeights)
        self.batch_size = options.batch_size or (1 if alone else pair.device.batch_size * shape.data)

        # Of a program's results, only an adapter needs a config to be placed.
        adapted = pair.drafter.model.config if pair.drafter else None
        place = self.mesh and functools.partial(sharding.shardings, self.mesh, config=adapted)
        stored = Executables(options) if pair.on_cpu and not self.mesh else None
        if not stored:
            enable_persistent_cache()
        self._programs = Programs(progress, place, stored)
        self.requests = Requests(pair, self.tokenizer, self.budget)
        self._latest: Run | None = None

    @functools.cached_property
    def weights(self) -> Weights:
        """The arrays that `decoder` takes, loaded on first use."""
        return self.pair.load(self.mesh, self._programs.progress)

    @property
    def setup(self) -> Setup:
        return Setup(self.decoder, self.pair.menu(rows=1), self.weights, self._programs, self.pair.device)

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
        requests = self.prepare(records, validated(GenerationOptions, options))
        results = [event for event in self.begin().answer(requests) if isinstance(event, Result)]
        return results if many else results[0]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Yields the pieces of the text that `generate` would return, as they are settled."""
        requests = self.prepare([Record(prompt)], validated(GenerationOptions, options))
        return (event for event in self.begin().answer(requests) if isinstance(event, str))

    def chat(self, **options: Any) -> Chat:
        """Begins a conversation. `options` are those of `generate`, and hold for every turn."""
        seeded = validated(GenerationOptions, options).seeded()
        return Chat(self.requests, self.begin(keeps_cache=True), seeded)

    def prepare(
        self, records: Sequence[Record], options: GenerationOptions, samples: int = 1
    ) -> list[Request]:
        """Checks and tokenises every prompt, and settles its settings. Needs no weights."""
        seeded = options.seeded()
        firsts = hosts.from_leader(
            lambda: [self.requests.make(record, place, seeded) for place, record in enumerate(records)]
        )
        return [first._replace(sample=sample) for first in firsts for sample in range(samples)]

    def begin(self, keeps_cache: bool = False) -> Run:
        """A run for the requests of one `prepare`, with a fresh planner and adapter."""
        rows = functools.partial(self.budget.rows_for, most=self.batch_size)
        # A run must not refer to its engine, or the weights would outlive both until a collection.
        waits = self.pair.on_cpu and not self.mesh and "weights" not in vars(self)
        setup = functools.partial(_setup_for, self.pair, self._programs, None if waits else self.weights)
        context = self.pair.target.model.config.context_length
        capacity = functools.partial(buckets.for_batch, context=context, fits=self.budget.fits)
        self._latest = Run(Means(setup, rows, capacity, self.requests, self.tokenizer.backend), keeps_cache)
        return self._latest

    def replace(self, **options: Any) -> "Engine":
        """An engine with some options of `load` changed, which shares the weights already loaded."""
        changed = validated(EngineOptions, {**self.options.model_dump(), **options})
        return Engine(changed, self._programs.progress, self.pair.opened)

    def save_adapter(self, folder: str | Path) -> None:
        """Writes what the drafter learned during the latest call or chat to a new folder."""
        from tts_jax.loading import adapters  # Orbax takes a second to import.

        learner, drafter = self.decoder.learner, self.pair.drafter
        adapter = self._latest and self._latest.adapter
        if not (learner and learner.scope == "run" and adapter and drafter):
            raise InputError("there is no adapter to save; generate with adapt 'on' and scope 'run' first")
        masters = multihost_utils.process_allgather(dict(adapter.parameters), tiled=True)
        manifest = adapters.Manifest.describe(learner.trains, self.pair.target, drafter)
        parameters = {name: each[0] for name, each in masters.items()}
        hosts.from_leader(
            lambda: adapters.save(Path(folder).expanduser(), parameters, manifest, drafter.model.packing)
        )


def _setup_for(pair: Pair, programs: Programs, weights: Weights | None, rows: int) -> Setup:
    """With no `weights`, they are read onto one device, if possible while the first programs compile."""
    load = functools.partial(pair.load, None, programs.progress)
    shapes = None if weights else pair.abstract_weights()
    setup = Setup(pair.decoder_for(rows), pair.menu(rows), weights or shapes or load(), programs, pair.device)
    return setup._replace(load=load) if shapes else setup
