"""What a network that was made to draft says about itself, and about its target."""

import abc
from collections.abc import Mapping
from typing import Any, Self

from flax import nnx

from tts_jax.models.network import Network


class DraftNetwork[Module: nnx.Module](Network[Module]):
    @classmethod
    def recognise(cls, config: Mapping[str, Any]) -> Self | None:
        """The network that a `config.json` describes, or None if that is of another kind."""
        return None

    @abc.abstractmethod
    def taps(self, target_layers: int) -> tuple[int, ...]:
        """After how many of the target's layers each feature is taken."""

    @property
    def target_sizes(self) -> dict[str, int | None]:
        """The fields that its target's config must have. None stands for any value."""
        return self.config.model_dump(include={"hidden_size", "vocab_size"})
