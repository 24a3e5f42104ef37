"""Grouped-query attention over a read-only cache and a block of new tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tts_jax import ops
from tts_jax.models import sharding
from tts_jax.models.config import ModelConfig
from tts_jax.models.layers import HeadNorm, Linear, placeholder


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
        family = config.family
        self.gated, self.zero_centred = family.gated_attention, family.zero_centred_norms
        size, bias = input_size or config.hidden_size, config.attention_bias
        self.qkv_proj = Linear(
            size, config.num_key_value_heads * sum(self.widths), bias=bias or family.qkv_bias
        )
        self.o_proj = Linear(config.num_attention_heads * config.head_dim, config.hidden_size, bias=bias)
        self.epsilon, normalises = config.rms_norm_eps, family.normalises_heads
        self.q_norm, self.k_norm = (HeadNorm(config.head_dim) if normalises else None for _ in range(2))
        self.sinks = nnx.Param(placeholder(config.num_attention_heads)) if family.attention_sinks else None
        # `ops.attention` divides scores by the square root of the head's size.
        self.query_scale = (config.head_dim / (config.query_pre_attn_scalar or config.head_dim)) ** 0.5

    def __call__(
        self, inputs: Float[Array, "B N in"], context: Context
    ) -> tuple[Float[Array, "B N H"], ops.KeyValues]:
        cached, layer, visible, rotate, earlier = context
        queries, fresh, gates = self.project(inputs, rotate)
        if self.query_scale != 1:
            queries *= self.query_scale
        sinks = None if self.sinks is None else self.sinks[...]
        mixed, fresh = ops.attention(queries, fresh, cached, layer, visible, earlier, sinks)
        if gates is not None:
            mixed *= jax.nn.sigmoid(gates)
        # Devices that share a key head all compute its queries, which spares them an exchange.
        mixed = mixed.reshape(*fresh.keys.shape[:3], -1)
        mixed = sharding.by_rows(mixed, self.o_proj.weight.get_value(), None, "key_heads")
        outputs = self.o_proj(mixed.reshape(*inputs.shape[:2], -1))
        if self.o_proj.bias is not None:
            # Padding stays zero, so that it chooses no expert.
            outputs = jnp.where(visible.dense.any(-1, keepdims=True), outputs, 0)
        return outputs, fresh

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
