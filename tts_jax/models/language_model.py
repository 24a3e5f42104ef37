"""A causal language model, as a target or as a drafter."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from tts_jax.models.config_file import read_config
from tts_jax.models.network import Network
from tts_jax.models.transformer import Transformer


@dataclasses.dataclass(frozen=True)
class LanguageModel(Network[Transformer]):
    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Builds the model that the contents of a `config.json` describe."""
        return cls(read_config(config))

    def build(self) -> Transformer:
        return Transformer(self.config)

    def own_name(self, stored: str) -> str | None:
        if stored.startswith(self.config.family.other_networks):
            return None
        return super().own_name(stored.replace("model.language_model.", "model."))
