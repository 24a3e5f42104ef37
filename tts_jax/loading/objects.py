"""The options of `load` that may be objects of the caller's, and not names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from tts_jax import verify
from tts_jax.decoding.compose import require_drafter, require_rule
from tts_jax.drafters.base import Drafter, TrainableDrafter
from tts_jax.drafters.neural import NeuralDrafter
from tts_jax.errors import InputError
from tts_jax.loading import in_memory
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.loading.in_memory import InMemory
from tts_jax.models.language_model import LanguageModel
from tts_jax.models.network import Network, Tensors
from tts_jax.options import EngineOptions


class Objects(NamedTuple):
    """Each is None where an option names it.

    Attributes:
        drafter_checkpoint: The weights of a drafter that runs one of this package's networks.
        drafter_tensors: Those of any other drafter, which are taken as they are.
    """

    target: InMemory | None = None
    drafter: Drafter | None = None
    drafter_checkpoint: InMemory | None = None
    drafter_tensors: Tensors | None = None
    rule: verify.AnyRule | None = None

    @property
    def has_drafter(self) -> bool:
        return self.drafter is not None or self.drafter_checkpoint is not None

    @property
    def are_given(self) -> bool:
        return any(each is not None for each in self)

    def without_drafter(self) -> Self:
        return self._replace(drafter=None, drafter_checkpoint=None, drafter_tensors=None)

    def taking(
        self, given: Mapping[str, Any], target: Checkpoint | None = None
    ) -> tuple[Self, dict[str, Any]]:
        """Takes the objects out of some options, and leaves names that `EngineOptions` accepts.

        A model in memory that comes with no tokenizer has that of the earlier `target`.
        """
        objects, options = self, dict(given)
        tokenizer = options.pop("tokenizer", None)
        if "model" in options:
            own = None if _is_name(options["model"]) else _target(options["model"], tokenizer, target)
            objects, options["model"] = objects._replace(target=own), own.name if own else options["model"]
        if tokenizer is not None and not ("model" in options and objects.target):
            raise InputError("tokenizer goes with a model in memory, given as (model, tensors)")
        if "drafter" in options:
            objects = objects.without_drafter()
            if not _is_name(drafter := options["drafter"]):
                objects, options["drafter"] = (
                    objects._with_drafter(drafter),
                    in_memory.named(name_of(drafter)),
                )
        if "verify" in options:
            objects = objects._replace(rule=None)
            if not _is_name(rule := options["verify"]):
                require_rule(rule)
                built_in = verify.built_in_name(rule)
                objects = objects._replace(rule=None if built_in else rule)
                options["verify"] = built_in or EngineOptions().verify
        return objects, options

    def _with_drafter(self, given: Any) -> Self:
        tensors: Any
        drafter, tensors = given if _is_pair(given) else (given, None)
        if isinstance(drafter, TrainableDrafter | Network) and tensors is None:
            raise InputError(f"{name_of(given)} has weights; give it as (drafter, tensors)")
        if isinstance(drafter, Network):
            return self._replace(drafter_checkpoint=InMemory(name_of(given), drafter, tensors))
        require_drafter(drafter)
        if isinstance(drafter, NeuralDrafter):
            checkpoint = InMemory(name_of(given), drafter.model, tensors)
            return self._replace(drafter=drafter, drafter_checkpoint=checkpoint)
        return self._replace(drafter=drafter, drafter_tensors=tensors)


def name_of(given: Any) -> str:
    """What results call a drafter or a rule that is an object."""
    subject = given[0] if _is_pair(given) else given
    return str(getattr(subject, "__name__", type(subject).__name__))


def _target(given: Any, tokenizer: Any, earlier: Checkpoint | None) -> InMemory:
    if not (_is_pair(given) and isinstance(given[0], LanguageModel)):
        raise InputError("model must be a Hub id, a folder, or a LanguageModel and its tensors as a pair")
    if tokenizer is None and earlier:
        return InMemory.after(earlier, *given)
    source = in_memory.source_of(tokenizer)
    return InMemory(source.name, given[0], given[1], source)


def _is_name(given: Any) -> bool:
    """Or some other plain value, which `EngineOptions` refuses in its own words."""
    return given is None or isinstance(given, str | Path | int | float | list | dict)


def _is_pair(given: Any) -> bool:
    return type(given) is tuple and len(given) == 2
