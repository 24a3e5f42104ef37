"""A target with its drafter, as their configs describe them."""

import filecmp
import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from huggingface_hub.utils import disable_progress_bars
from jax.experimental import multihost_utils

from tts_jax import verify
from tts_jax.adapt.parameters import FullWeights
from tts_jax.drafters.base import Drafter, Weights
from tts_jax.drafters.memory import MemoryDrafter
from tts_jax.errors import CheckpointError, Error, InputError, naming
from tts_jax.loading import assembly, defaults, in_memory, memories
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.loading.in_memory import InMemory
from tts_jax.loading.objects import Objects, name_of
from tts_jax.loading.originals import original_of
from tts_jax.models import sharding
from tts_jax.models.language_model import LanguageModel
from tts_jax.models.network import HEAD, Tensors
from tts_jax.options import EngineOptions
from tts_jax.planning.plan import Menu
from tts_jax.system.progress import Progress
from tts_jax.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


class Pair:
    """Everything that follows from the options, short of reading weights.

    Attributes:
        drafter: Its checkpoint, if it has weights.
        decoder: In the shape that the planner starts from for one row.
        opened: Checkpoints by name. Pairs that share them share loaded weights too.
        objects: What the caller gave in place of names.
    """

    def __init__(
        self,
        options: EngineOptions,
        opened: dict[str, Checkpoint],
        objects: Objects | None = None,
        *,
        on_cpu: bool,
        fetches: bool = True,
    ) -> None:
        """Unless it `fetches`, it downloads no weights, and takes a config's word for an MTP head."""
        self.options, self.opened, self.on_cpu = options, opened, on_cpu
        self.objects = objects or Objects()
        self._rule = verify.RULES[options.verify] if self.objects.rule is None else self.objects.rule
        self._partner, failure = self._open_checkpoints()
        self.target: Checkpoint = self.objects.target or opened[options.model]
        model = self.target.language_model
        self.dtype = options.dtype or defaults.dtype_for(
            self.target.stored_dtype, on_cpu, model.parameter_count
        )
        self.device = defaults.for_device(
            self.dtype, on_cpu, bool(options.quantize), sparse=bool(model.config.experts)
        )
        if options.quantize and model.config.weight_block_size:
            raise InputError(f"{self.target.name} is quantised already; leave out --quantize")
        if options.drafter == "auto":
            self._choose_drafter(failure, fetches)
        else:
            self._take_drafter(options.drafter, fetches)

    @property
    def has_own_rule(self) -> bool:
        """Whether the rule is the caller's. It then verifies every row, and `coupled` cannot stand in."""
        return not verify.built_in_name(self._rule)

    def menu(self, rows: int) -> Menu:
        menu = assembly.menu_for(self.options, self.device, self.decoder.drafter, rows, self._rule)
        # On a CPU, training gains a partner nothing within an answer, and is slow to compile.
        is_partner = self.drafter_name.lower() == self._partner.lower()
        return menu._replace(defers_trials=is_partner and self.on_cpu)

    def load(self, mesh: jax.sharding.Mesh | None, progress: Progress) -> Weights:
        adapter, own = None, self.objects.drafter_tensors
        drafter = None if own is None else in_memory.placed(own, mesh)
        if self.drafter:
            drafter = self.drafter.tensors(self.dtype, progress, mesh, int8=self.int8_drafter)
            if self._saved:
                adapter = sharding.from_host(self._saved.parameters(drafter), mesh, self.drafter.model.config)
        if self._slots is not None:
            adapter = sharding.from_host({"slots": self._slots}, mesh)
        return Weights(
            self.target.tensors(self.dtype, progress, mesh, int8=self.int8_target), drafter, adapter
        )

    def retarget(self, tensors: Tensors, like: Tensors, mesh: jax.sharding.Mesh | None) -> Tensors:
        """Gives the target new tensors, and returns them in the form of the loaded ones, `like`."""
        model = self.target.language_model
        target = InMemory.after(self.target, model.untied if HEAD in like else model, tensors)
        if HEAD in target.model.shapes and HEAD not in like:
            raise InputError(f"the head of {self.target.name} is tied to its embedding; leave out {HEAD}")
        converted = target.tensors(self.dtype, mesh=mesh, int8=self.int8_target)
        target.keep_only(converted)
        self.target, self.objects = target, self.objects._replace(target=target)
        self.options = self.options.model_copy(update={"model": target.name})
        vars(self).pop("description", None)
        return converted

    def abstract_weights(self) -> Weights | None:
        """The shapes that `load` gives on one device, if the configs tell them. It checks the files first."""
        target = self.target.shapes_to_load(self.dtype, self.int8_target)
        drafter = self.drafter.shapes_to_load(self.dtype, self.int8_drafter) if self.drafter else None
        if self.options.adapter or target is None or (self.drafter and drafter is None):
            return None
        return Weights(target, drafter)

    def require_same_tokens(self, tokenizer: Tokenizer | None = None) -> None:
        """Raises if the drafter's ids mean other tokens. `tokenizer` is the target's, if it has been read."""
        target, drafter = self.target, self.drafter
        if drafter is None or drafter.source == target.source or isinstance(drafter, InMemory):
            return
        # Any other kind was trained for its target, and may be published without a tokenizer.
        if drafter.source.has("tokenizer.json") or isinstance(drafter.model, LanguageModel):
            ours, theirs = target.tokenizer_file(), drafter.tokenizer_file()
            if not filecmp.cmp(ours, theirs, shallow=False):
                (tokenizer or Tokenizer(target.name, ours)).require_same_tokens(drafter.name, theirs)

    @property
    def identities(self) -> dict[str, str | None]:
        """What tells these checkpoints from others of the same names. A folder is read whole at first."""
        return {"model": self.target.identity, "drafter": self.drafter.identity if self.drafter else None}

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        """What results report of it. What is left to the planner is None."""
        options, menu, shape = self.options, self.menu(rows=1), self.decoder.shape
        is_fixed = isinstance(self._rule, verify.RuleWithMemory)
        drafts, length = (each or is_fixed for each in (options.drafts, options.draft_length))
        return {
            "model": self.target.name,
            "model_commit": self.target.commit,
            "drafter": self.drafter_name,
            "drafter_commit": self.drafter.commit if self.drafter else None,
            "dtype": self.dtype,
            "quantize": self.options.quantize,
            "verify": in_memory.named(name_of(self._rule)) if self.has_own_rule else options.verify,
            "drafts": shape.drafts if drafts else None,
            "draft_length": shape.length if length else None,
            "nodes": shape.nodes if drafts and length else None,
            "stride": menu.stride,
            "adapt": {"on": True, "off": False, "auto": None}[menu.adapt],
        }

    def _open_checkpoints(self) -> tuple[str, Error | None]:
        """Returns the target's partner, if it has one, and why `auto` could not open that."""
        model, drafter = self.options.model, self.options.drafter
        partner = defaults.PARTNERS.get(model.partition("@")[0].lower(), "")

        def open_one(name: str, optional: bool = False) -> None:
            if name and name not in self.opened:
                self.opened[name] = Checkpoint(name, optional)

        chooses = drafter == "auto"
        at_hand = self.objects.has_drafter or drafter in (model, "mtp", *assembly.WEIGHTLESS_DRAFTERS)
        named = "" if at_hand else drafter
        # Both at once, since each may wait for the Hub. The switch of the bars is global, so one
        # thread would turn them on again under the other.
        with disable_progress_bars(), ThreadPoolExecutor(1) as other_thread:
            other = other_thread.submit(open_one, partner if chooses else named, chooses)
            open_one("" if self.objects.target else model)
        original = original_of(self.objects.target or self.opened[model])
        partner = partner or defaults.PARTNERS.get(original or "", "")
        try:
            other.result()
            if chooses:
                open_one(partner, optional=True)
        except CheckpointError as error:
            if not chooses:
                raise
            return partner, error
        return partner, None

    def _choose_drafter(self, failure: Error | None, fetches: bool) -> None:
        """The partner if it can be had and suits the options, or else the MTP head, or else the memory."""
        if self._partner and not failure:
            try:
                self._take_drafter(self._partner, fetches)
                if fetches and self.drafter and self.drafter.files:
                    self.require_same_tokens()
            except (CheckpointError, InputError) as error:
                failure = error
        shared = self._partner and fetches and jax.process_count() > 1
        if shared and multihost_utils.process_allgather(np.int32(failure is not None)).any():
            failure = failure or CheckpointError("another process could not get it")
        if self._partner and not failure:
            return
        weightless = "ngram" if self.options.adapt == "off" and not self.options.adapter else "memory"
        name = "mtp" if self.target.has_mtp(fetches) else weightless
        if failure and name == weightless and self.options.adapt == "on":
            # It was the partner that was to be trained.
            raise failure
        try:
            self._take_drafter(name, fetches)
        except (CheckpointError, InputError) as error:
            # The options need a drafter with weights.
            raise (failure or error) from None
        if failure:
            _log.warning("Drafting with %s in place of %s: %s", name, self._partner, failure)

    def _take_drafter(self, name: str, fetches: bool) -> None:
        options = self.options
        self.drafter = self._open_drafter(name, fetches)
        self.drafter_name = self.drafter.name if self.drafter and name != "mtp" else name
        self._saved = None
        if options.adapter and self.drafter:
            from tts_jax.loading.adapters import SavedAdapter  # Orbax takes a second to import.

            self._saved = SavedAdapter.open(options.adapter.expanduser(), self.target, self.drafter)
            self.drafter = self._saved.drafter
        if options.adapter and self.objects.drafter_tensors is not None:
            raise InputError(f"a saved adapter is for a drafter that is loaded by name, not for {name}")
        if (drafter := self.objects.drafter) is None:
            drafter = self._pair(self.drafter) if self.drafter else assembly.WEIGHTLESS_DRAFTERS[name]
        elif options.drafter_window or options.drafter_taps:
            raise InputError(f"drafter_window and drafter_taps cannot change {name}; build it with them")
        self._slots = None
        if options.adapter and isinstance(drafter, MemoryDrafter):
            self._slots = memories.load(options.adapter.expanduser(), self.target)
        saved = self._saved.manifest.trains if self._saved else None
        menu = assembly.menu_for(options, self.device, drafter, 1, self._rule)
        target = self.target.language_model
        self.decoder = assembly.decoder_for(options, menu, target, drafter, saved, self._rule)
        self.int8_target, self.int8_drafter = options.quantize == "int8", self._wants_int8_drafter()

    def _open_drafter(self, name: str, fetches: bool) -> Checkpoint | None:
        if self.objects.has_drafter:
            return self.objects.drafter_checkpoint
        if name in assembly.WEIGHTLESS_DRAFTERS:
            return None
        if name == "mtp" and not self.target.has_mtp(fetches):
            raise CheckpointError(f"{self.target.name} has no MTP head; name another drafter, or ngram")
        return (self.target if name in ("mtp", self.options.model) else self.opened[name]).as_drafter

    def _pair(self, checkpoint: Checkpoint) -> Drafter:
        with naming(f"{checkpoint.role} cannot draft for {self.target.name}"):
            window, taps = self.options.drafter_window, self.options.drafter_taps
            return checkpoint.drafter_for(self.target.language_model, window, taps)

    def _wants_int8_drafter(self) -> bool:
        options, learner = self.options, self.decoder.learner
        full = learner is not None and isinstance(learner.trains, FullWeights)
        if full and (options.int8_drafter or (self.drafter and self.drafter.model.config.weight_block_size)):
            raise InputError("a quantised drafter cannot go with training or loading full weights")
        if options.int8_drafter is not None:
            return options.int8_drafter
        if self.drafter is self.target:
            return bool(options.quantize) and not full
        # An adapter that is saved or loaded belongs to the weights as published.
        exact = full or options.adapt == "on" or options.adapter
        return (self.device.int8_drafter or bool(options.quantize)) and not exact
