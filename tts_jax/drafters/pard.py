"""PARD: a language model that was tuned to continue a run of masks. PARD-2 also reads features."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Float
from pydantic import NonNegativeInt

from tts_jax.core.transcript import Transcript
from tts_jax.drafters import neural
from tts_jax.drafters.base import Observation, Weights
from tts_jax.drafters.network import DraftNetwork
from tts_jax.drafters.neural import Memory
from tts_jax.drafters.parallel import ParallelDrafter, masked
from tts_jax.errors import CheckpointError, validated
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache
from tts_jax.models.config import ModelConfig
from tts_jax.models.config_file import read_config
from tts_jax.models.layers import Linear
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
class PardModel(DraftNetwork[Pard]):
    own: PardConfig

    @classmethod
    def recognise(cls, config: Mapping[str, Any]) -> Self | None:
        if "pard_token" not in config or config.get("speculators_model_type"):
            return None
        second = config.get("pard2") or config.get("spd_type") == "pard2"
        keys = {key: value for key, value in config.items() if second or not key.startswith("pard2")}
        own = validated(PardConfig, keys, CheckpointError)
        if second and not (own.pard2_target_layers and own.pard2_target_dim):
            raise CheckpointError("a PARD-2 config needs pard2_target_layers and pard2_target_dim")
        return cls(read_config(config), own)

    def build(self) -> Pard:
        return Pard(self.config, self.own)

    def taps(self, target_layers: int) -> tuple[int, ...]:
        return tuple(tap + (target_layers + 1) * (tap < 0) for tap in self.own.pard2_target_layers)

    @property
    def target_sizes(self) -> dict[str, int | None]:
        count = len(self.own.pard2_target_layers)
        return {"hidden_size": self.own.pard2_target_dim // count} if count else {}

    @property
    def extra_files(self) -> tuple[str, ...]:
        return ("warp_model.bin",) if self.own.pard2_target_dim else ()


@dataclasses.dataclass(frozen=True)
class PardDrafter(ParallelDrafter):
    model: PardModel

    @property
    def depth_decay(self) -> float:
        return 0.7

    @property
    def free_length(self) -> int:
        return 12

    def observe(self, weights: Weights, state: Memory, transcript: Transcript, seen: Observation) -> Memory:
        module, cache, width = self._bind(weights), state.cache, seen.features.shape[1]
        counts = jnp.clip(transcript.lengths - 1 - cache.lengths, 0, width)
        block = Block.from_text(transcript.window(cache.lengths, width), cache, counts)
        before = jnp.concatenate([state.feature[:, None], seen.features[:, :-1]], axis=1)
        reading = module.read(block.within(self.window), cache, hints=self._hints(module, before))
        return neural.with_feature(state, seen)._replace(cache=cache.append(reading.entries, counts))

    def _guess(
        self,
        module: Any,
        cache: Cache,
        roots: Array,
        positions: Array,
        features: Array,
        length: int,
        real: Array,
    ) -> Float[Array, "B S L H"]:
        block = masked(roots, positions, self.model.own.pard_token, length, real).within(self.window)
        hints = self._hints(module, features.repeat(length, axis=1))
        return module.read(block, cache, hints=hints).hidden.reshape(*roots.shape, length, -1)

    def _hints(self, module: Any, features: Float[Array, "B N F"]) -> Float[Array, "B N H"] | float:
        return self.model.own.pard2_scale * module.target_proj(features) if self.taps else 0.0
