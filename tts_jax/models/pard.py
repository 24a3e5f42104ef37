"""PARD: a language model that was tuned to continue a run of masks. PARD-2 also reads features."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import pydantic
from pydantic import NonNegativeInt

from tts_jax.errors import CheckpointError, validated
from tts_jax.models.config import ModelConfig
from tts_jax.models.config_file import read_config
from tts_jax.models.layers import Linear
from tts_jax.models.network import Network
from tts_jax.models.transformer import Transformer


class PardConfig(pydantic.BaseModel, frozen=True):
    """`pard2_target_layers` index the target's residual streams, usually from the end."""

    pard_token: NonNegativeInt
    pard2_target_layers: tuple[int, ...] = ()
    pard2_target_dim: NonNegativeInt = 0
    pard2_scale: float = 0.02
    pard2_proj_bias: bool = False


class Pard(Transformer):
    def __init__(self, config: ModelConfig, own: PardConfig) -> None:
        super().__init__(config)
        size, bias = own.pard2_target_dim, own.pard2_proj_bias
        self.target_proj = Linear(size, config.hidden_size, bias=bias) if size else None


@dataclasses.dataclass(frozen=True)
class PardModel(Network[Pard]):
    own: PardConfig

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        second = config.get("pard2") or config.get("spd_type") == "pard2"
        keys = {key: value for key, value in config.items() if second or not key.startswith("pard2")}
        own = validated(PardConfig, keys, CheckpointError)
        if second and not (own.pard2_target_layers and own.pard2_target_dim):
            raise CheckpointError("a PARD-2 config needs pard2_target_layers and pard2_target_dim")
        return cls(read_config(config), own)

    def build(self) -> Pard:
        return Pard(self.config, self.own)

    @property
    def extra_files(self) -> tuple[str, ...]:
        return ("warp_model.bin",) if self.own.pard2_target_dim else ()
