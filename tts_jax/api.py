"""Text in, text out."""

import concurrent.futures
import contextlib
import functools
import importlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import jax
from jax.experimental import multihost_utils

from tts_jax.core.sampling import shortlist_for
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
from tts_jax.serving.device import Device, Dimensions, batch_sizes
from tts_jax.serving.executables import Executables
from tts_jax.serving.filters import Filters
from tts_jax.serving.programs import Programs, enable_persistent_cache
from tts_jax.serving.request import Request, Requests
from tts_jax.serving.scheduler import Scheduler
from tts_jax.serving.submission import Submission, in_order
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
        scheduler: Serves all of its calls, from any thread.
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
        # Hosts must make the same plans, even if their processors differ.
        pair.device = hosts.agreed(pair.device)
        self.decoder, self.dtype, self.drafter_name = pair.decoder, pair.dtype, pair.drafter_name
        self.tokenizer = Tokenizer(pair.target.name, pair.target.tokenizer_file(), options.chat_template)
        pair.require_same_tokens(self.tokenizer)

        self.budget = Budget.at_hand(pair, options.mesh)
        config, shape = pair.target.model.config, self.budget.shape
        self.budget.require_room(min(buckets.SMALLEST, config.context_length))
        self.mesh = meshes.build(shape, config)
        # Engines share the forms of the weights that they have in common, and no other form stays alive.
        forms = ((pair.target, pair.int8_target), (pair.drafter, pair.int8_drafter))
        self._held = [each.hold(pair.dtype, self.mesh, int8) for each, int8 in forms if each]
        self.batch_size = self.budget.batch_size

        # Of a program's results, only an adapter needs a config to be placed.
        adapted = pair.drafter.model.config if pair.drafter else None
        place = self.mesh and functools.partial(sharding.shardings, self.mesh, config=adapted)
        stored = Executables(options) if pair.on_cpu and not self.mesh else None
        if not stored:
            enable_persistent_cache()
        self._progress, self.requests = progress, Requests(pair, self.tokenizer, self.budget)
        dimensions = Dimensions(
            sizes=batch_sizes(self.budget.shards, self.batch_size),
            capacity=self.budget.longest_row,
            widths=pair.device.prefill_widths(self.budget.longest_row, bool(config.recurrent_layers)),
            end_tokens=len(self.requests.end_tokens),
            suppressed=self.requests.suppressed,
        )
        load = functools.partial(pair.load, self.mesh, progress)
        shapes = pair.abstract_weights if stored else lambda: None
        device = Device(pair.decoder, dimensions, Programs(progress, place, stored), load, shapes)
        self.scheduler = Scheduler(device, pair, self.budget, self.requests)

    @property
    def weights(self) -> Weights:
        """The arrays that `decoder` takes, loaded on first use."""
        return self.scheduler.device.weights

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
        results = [event for event in self._answer(records, options) if isinstance(event, Result)]
        return results if many else results[0]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Yields the pieces of the text that `generate` would return, as they are settled."""
        return (event for event in self._answer([Record(prompt)], options) if isinstance(event, str))

    def chat(self, **options: Any) -> Chat:
        """Begins a conversation. `options` are those of `generate`, and hold for every turn."""
        return Chat(self.requests, self.scheduler, validated(GenerationOptions, options))

    def warm_up(self) -> None:
        """Compiles all of its programs and takes all of its cache. No later request compiles anything."""
        shortlist = shortlist_for(self.pair.target.sampling.top_k or 0) or shortlist_for(1)
        self.scheduler.warm_up([Filters(shortlist=shortlist), Filters()])

    def forget(self) -> None:
        """Drops what the drafter has learned, and the prompts that the cache holds."""
        self.scheduler.forget()

    def prepare(
        self, records: Sequence[Record], options: GenerationOptions, samples: int = 1
    ) -> list[Request]:
        """Checks and tokenises every prompt, and settles its settings. Needs no weights."""
        seeded = options.seeded()
        firsts = hosts.from_leader(
            lambda: [self.requests.make(record, place, seeded) for place, record in enumerate(records)]
        )
        return [first._replace(sample=sample) for first in firsts for sample in range(samples)]

    def submit(self, requests: Sequence[Request]) -> Submission:
        """Queues those of `prepare`, apart from all others, so that their seed repeats them."""
        return self.scheduler.submit(requests, batch=self.scheduler.private_batch())

    def replace(self, **options: Any) -> "Engine":
        """An engine with some options of `load` changed, which shares the weights already loaded."""
        changed = validated(EngineOptions, {**self.options.model_dump(), **options})
        self.scheduler.free_cache()
        return Engine(changed, self._progress, self.pair.opened)

    def save_adapter(self, folder: str | Path) -> None:
        """Writes the adapter that the latest call or chat used to a new folder."""
        from tts_jax.loading import adapters  # Orbax takes a second to import.

        learner, drafter = self.decoder.learner, self.pair.drafter
        masters = self.scheduler.with_adapter(
            lambda adapter: (
                adapter and multihost_utils.process_allgather(dict(adapter.parameters), tiled=True)
            )
        )
        if not (learner and masters and drafter):
            raise InputError("there is no adapter to save; generate with adapt 'on' and scope 'run' first")
        manifest = adapters.Manifest.describe(learner.trains, self.pair.target, drafter)
        parameters = {name: each[0] for name, each in masters.items()}
        hosts.from_leader(
            lambda: adapters.save(Path(folder).expanduser(), parameters, manifest, drafter.model.packing)
        )

    def _answer(self, records: Sequence[Record], options: Mapping[str, Any]) -> Iterator[str | Result]:
        """Checks the request at once, and submits it when the first event is asked for."""
        given = validated(GenerationOptions, options)
        requests = self.prepare(records, given)

        def events() -> Iterator[str | Result]:
            submission = self.scheduler.submit(requests) if given.seed is None else self.submit(requests)
            with contextlib.closing(self.scheduler.follow(submission)) as followed:
                yield from in_order(followed, Result.or_raise)

        return events()
