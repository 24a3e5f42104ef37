"""Grouped-query attention over a read-only cache and a block of new tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tts_jax import ops
from tts_jax.models import sharding
from tts_jax.models.config import ModelConfig
from tts_jax.models.layers import HeadNorm, Linear


class Context(NamedTuple):
    """What one layer needs beside its inputs.

    Attributes:
        cached: Its slot of the cache.
        layer: Its place in that slot's stack.
        earlier: That slot's entries for tokens that are neither in the cache nor in the block.
    """

    cached: Any
    layer: Int[Array, ""] | int
    visible: ops.Visible
    rotate: ops.Rotation
    earlier: ops.KeyValues | None


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, input_size: int | None = None) -> None:
        self.head_dim, self.widths = config.head_dim, config.qkv_widths
        self.gated, self.zero_centred = config.family.gated_attention, config.family.zero_centred_norms
        size, bias = input_size or config.hidden_size, config.attention_bias
        self.qkv_proj = Linear(size, config.num_key_value_heads * sum(self.widths), bias=bias)
        self.o_proj = Linear(config.num_attention_heads * config.head_dim, config.hidden_size, bias=bias)
        self.epsilon, normalises = config.rms_norm_eps, config.family.normalises_heads
        self.q_norm, self.k_norm = (HeadNorm(config.head_dim) if normalises else None for _ in range(2))

    def __call__(
        self, inputs: Float[Array, "B N in"], context: Context
    ) -> tuple[Float[Array, "B N H"], ops.KeyValues]:
        cached, layer, visible, rotate, earlier = context
        queries, fresh, gates = self.project(inputs, rotate)
        mixed, fresh = ops.attention(queries, fresh, cached, layer, visible, earlier)
        if gates is not None:
            mixed *= jax.nn.sigmoid(gates)
        # Devices that share a key head all compute its queries, which spares them an exchange.
        mixed = mixed.reshape(*fresh.keys.shape[:3], -1)
        mixed = sharding.by_rows(mixed, self.o_proj.weight.get_value(), None, "key_heads")
        return self.o_proj(mixed.reshape(*inputs.shape[:2], -1)), fresh

    def project(
        self, inputs: Float[Array, "B N in"], rotate: ops.Rotation
    ) -> tuple[Float[Array, "B N heads D"], ops.KeyValues, Float[Array, "B N heads D"] | None]:
        """The queries, the entries and any gates."""
        shape = (*inputs.shape[:2], -1, sum(self.widths) // self.head_dim, self.head_dim)
        heads, gates, norms = self.qkv_proj(inputs).reshape(shape), None, None
        if self.gated:
            # Each query's gate lies beside it.
            gates = heads[:, :, :, 1:-2:2].reshape(*shape[:3], self.head_dim)
            heads = jnp.concatenate([heads[:, :, :, :-2:2], heads[:, :, :, -2:]], axis=3)
        if self.q_norm and self.k_norm:
            weights = self.q_norm.weight.get_value(), self.k_norm.weight.get_value()
            norms = ops.HeadNorms(*weights, jnp.float32(self.epsilon), centre=jnp.float32(self.zero_centred))
        return *ops.split_heads(heads, rotate, norms), gates
