"""Rotary position embeddings and their long-context scalings."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Int
from pydantic import PositiveFloat, PositiveInt

from tts_jax.errors import CheckpointError
from tts_jax.ops import Rotation

ROPE_KEYS = ("rope_scaling", "rope_parameters")

# These are for the positions of images, or tell how a model was trained.
_WITHOUT_EFFECT = {"mrope_section", "mrope_interleaved", "finetuned"}


class Rope(pydantic.BaseModel, frozen=True):
    """The `rope_parameters` of a config."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope"]
    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveInt
    partial_rotary_factor: float = pydantic.Field(default=1, gt=0, le=1)
    factor: PositiveFloat = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()

    @pydantic.model_validator(mode="after")
    def _scaling_has_a_factor(self) -> "Rope":
        if self.rope_type != "default" and "factor" not in self.model_fields_set:
            raise ValueError(f"the {self.rope_type} RoPE scaling has no factor")
        return self

    def require_fit(self, head_dim: int) -> None:
        pairs = int(head_dim * self.partial_rotary_factor) // 2
        if self.rope_type == "longrope" and not len(self.short_factor) == len(self.long_factor) == pairs:
            raise ValueError(f"longrope needs {pairs} numbers in each of short_factor and long_factor")

    def context_length(self, max_position_embeddings: int) -> int:
        if self.rope_type == "yarn":
            # It is switched on by editing a config, whose own limit is usually left as it was.
            return max(max_position_embeddings, int(self.factor * self.original_max_position_embeddings))
        if self.rope_type == "longrope" and self.short_factor != self.long_factor:
            # A longer text takes the long factors from its first token on, so its cache would be wrong.
            return min(max_position_embeddings, self.original_max_position_embeddings)
        return max_position_embeddings

    def at(self, positions: Int[Array, "B N"], head_dim: int) -> Rotation:
        channels = int(head_dim * self.partial_rotary_factor)
        plain = self.rope_theta ** (-np.arange(0, channels, 2) / channels)
        if self.rope_type == "longrope":
            frequencies = plain / self.short_factor
        else:
            slowed = self._slowed_share(plain)
            frequencies = plain * (1 - slowed + slowed / self.factor)
        angles = positions[:, :, None, None, None] * frequencies.astype(np.float32)
        cos, sin = self._amplitude() * jnp.cos(angles), self._amplitude() * jnp.sin(angles)
        return Rotation(jnp.concatenate([cos, sin], -2), jnp.concatenate([-sin, cos], -2))

    def _slowed_share(self, frequencies: np.ndarray) -> np.ndarray | float:
        """How far each frequency moves from its own value (0) to that value over `factor` (1)."""
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        match self.rope_type:
            case "linear":
                return 1.0
            case "llama3":
                return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])
            case "yarn":
                pairs = len(frequencies)
                first, last = (
                    pairs * math.log(turns[0] / beta, self.rope_theta)
                    for beta in (self.beta_fast, self.beta_slow)
                )
                if self.truncate:
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, 2 * pairs - 1)
                return np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
        return 0.0

    def _amplitude(self) -> float:
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.rope_type == "longrope":
            return math.sqrt(1 + math.log(max(self.factor, 1), max(self.original_max_position_embeddings, 2)))
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth


def unrotated(positions: Int[Array, "B N"], head_dim: int) -> Rotation:
    plain = Rope(rope_type="default", rope_theta=1, original_max_position_embeddings=1)
    return plain.at(jnp.zeros_like(positions), head_dim)


def rope_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Rope`, from wherever a config spells them."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    given = {key: value for key, value in given.items() if value is not None and key not in _WITHOUT_EFFECT}
    longest, kind = config["max_position_embeddings"], given.pop("type", given.get("rope_type", "default"))
    rope = {
        "rope_type": kind,
        "rope_theta": config.get("rope_theta", 10_000),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1),
        "original_max_position_embeddings": longest,
        **given,
    }
    if rope["rope_type"] != kind:
        raise CheckpointError(f"RoPE has the type {kind!r} but the rope_type {rope['rope_type']!r}; name one")
    if unknown := sorted(rope.keys() - Rope.model_fields):
        raise CheckpointError(f"RoPE with {', '.join(unknown)} is not supported")
    # As in transformers, this key counts for more at the top of a config.
    original = config.get("original_max_position_embeddings", rope["original_max_position_embeddings"])
    if kind == "longrope" and all(isinstance(each, int) and each > 0 for each in (longest, original)):
        rope.setdefault("factor", longest / original)
    return rope | {"original_max_position_embeddings": original}
