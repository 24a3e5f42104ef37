"""Loads a target and its drafter, and puts them behind a scheduler."""

import concurrent.futures
import functools
import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tts_jax.drafters.base import Weights
from tts_jax.drafters.memory import MemoryDrafter
from tts_jax.errors import InputError, validated
from tts_jax.loading import buckets, hardware, memories, meshes, rehearsal
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.loading.footprint import Budget
from tts_jax.loading.objects import Objects
from tts_jax.loading.pair import Pair
from tts_jax.models import sharding
from tts_jax.models.language_model import LanguageModel
from tts_jax.models.network import Tensors
from tts_jax.ops.cpu import library
from tts_jax.options import DEFAULT_MODEL, EngineOptions
from tts_jax.serving.client import Client
from tts_jax.serving.device import Device, Dimensions, batch_sizes
from tts_jax.serving.executables import Executables
from tts_jax.serving.filters import Filters
from tts_jax.serving.programs import Programs, enable_persistent_cache
from tts_jax.serving.request import Requests
from tts_jax.serving.scheduler import Scheduler
from tts_jax.system import hosts
from tts_jax.system.progress import Progress, silent
from tts_jax.text.tokenizer import Tokenizer


def load(
    model: str | Path | tuple[LanguageModel, Tensors] = DEFAULT_MODEL,
    *,
    progress: Progress = silent,
    **options: Any,
) -> "Engine":
    """Loads a target and its drafter.

    Args:
        model: A Hub id, which `@revision` may follow, a folder, or a model with its tensors. That needs
            a `tokenizer`: a Hub id, a folder or a tokenizer of transformers.
        progress: Is told of loading and compiling.
        **options: The fields of `EngineOptions`, such as `drafter`, `dtype` and `adapt`. `drafter` may
            also be a `Drafter`, alone or with its tensors, and `verify` may be a rule.
    """
    objects, names = Objects().taking({"model": model, **options})
    engine = Engine(validated(EngineOptions, names), progress, objects=objects)
    jax.block_until_ready(engine.weights)
    return engine


class Engine(Client):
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
        objects: Objects | None = None,
    ) -> None:
        if hardware.on_cpu():
            # Compiling the kernels, once for a machine, need not wait for the first program.
            concurrent.futures.ThreadPoolExecutor(1).submit(library.load)
        with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
            # The tokenizer's library is imported while the Hub answers.
            other_thread.submit(importlib.import_module, "transformers")
            self.pair = pair = Pair(options, dict(opened or {}), objects, on_cpu=hardware.on_cpu())
        # Hosts must make the same plans, even if their processors differ.
        pair.device = hosts.agreed(pair.device)
        self.decoder, self.dtype, self.drafter_name = pair.decoder, pair.dtype, pair.drafter_name
        self.tokenizer = Tokenizer(pair.target.name, pair.target.tokenizer_file(), options.chat_template)
        pair.require_same_tokens(self.tokenizer)

        if pair.objects.drafter is not None:
            rehearsal.require_fitting_trees(pair)

        self.budget = Budget.at_hand(pair, options.mesh)
        config, shape = pair.target.model.config, self.budget.shape
        self.budget.require_room(min(buckets.SMALLEST, config.context_length))
        self.mesh = meshes.build(shape, config)
        self._hold_weights()
        self.batch_size = self.budget.batch_size

        # Of a program's results, only an adapter needs a config to be placed.
        adapted = pair.drafter.model.config if pair.drafter else None
        place = self.mesh and functools.partial(sharding.shardings, self.mesh, config=adapted)
        # A stored program's key cannot see into the caller's code. JAX's own cache goes by what was traced.
        is_ours = not (pair.objects.are_given or pair.has_own_rule)
        stored = Executables(options) if pair.on_cpu and not self.mesh and is_ours else None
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
    def options(self) -> EngineOptions:
        return self.pair.options

    @property
    def weights(self) -> Weights:
        """The arrays that `decoder` takes, loaded on first use."""
        return self.scheduler.device.weights

    def warm_up(self) -> None:
        """Compiles all of its programs and takes all of its cache. No later request compiles anything."""
        self.scheduler.warm_up(Filters.for_all_requests(self.pair.target.sampling.top_k))

    def forget(self) -> None:
        """Drops what the drafter has learned, and the prompts that the cache holds."""
        self.scheduler.forget()

    def update_weights(self, tensors: Tensors) -> None:
        """Gives the target new tensors of the same names and shapes, for which no program is compiled.

        They are cast, quantised and placed as the old ones were. Running answers go on under them.
        The cached prompts are dropped, and what the drafter has learned is kept.
        """
        weights, name = self.weights, self.pair.target.name
        target = self.pair.retarget(tensors, weights.target, self.mesh)
        self.scheduler.replace_weights(weights._replace(target=target))
        self._hold_weights()
        if name != self.pair.target.name:
            # Requests keep the description that results report.
            self.requests = Requests(self.pair, self.tokenizer, self.budget)

    def replace(self, **options: Any) -> "Engine":
        """An engine with some options of `load` changed, which shares the weights already loaded."""
        objects, names = self.pair.objects.taking(options, self.pair.target)
        changed = validated(EngineOptions, {**self.options.model_dump(), **names})
        self.scheduler.free_cache()
        return Engine(changed, self._progress, self.pair.opened, objects)

    def save_adapter(self, folder: str | Path) -> None:
        """Writes the adapter that the latest call or chat used to a new folder."""
        if isinstance(self.decoder.drafter, MemoryDrafter):
            slots = self.scheduler.with_adapter(lambda held: None if held is None else np.array(held))
            if slots is None or self.options.adapt_scope == "request":
                raise InputError("there is no memory to save; generate with scope 'run' first")
            hosts.from_leader(lambda: memories.save(Path(folder).expanduser(), slots, self.pair.target))
            return

        from tts_jax.loading import adapters  # Orbax takes a second to import.

        learner, drafter = self.decoder.learner, self.pair.drafter
        masters = self.scheduler.with_adapter(
            lambda adapter: (
                adapter and multihost_utils.process_allgather(dict(adapter.parameters), tiled=True)
            )
        )
        if masters and not drafter:
            raise InputError(f"{self.drafter_name} has no files, by which an adapter could know it")
        if not (learner and masters and drafter):
            raise InputError("there is no adapter to save; generate with adapt 'on' and scope 'run' first")
        manifest = adapters.Manifest.describe(learner.trains, self.pair.target, drafter)
        parameters = {name: each[0] for name, each in masters.items()}
        hosts.from_leader(
            lambda: adapters.save(Path(folder).expanduser(), parameters, manifest, drafter.model.packing)
        )

    def _hold_weights(self) -> None:
        """Engines share the forms of the weights that they have in common, and no other form stays alive."""
        pair = self.pair
        forms = ((pair.target, pair.int8_target), (pair.drafter, pair.int8_drafter))
        self._held = [each.hold(pair.dtype, self.mesh, int8) for each, int8 in forms if each]
