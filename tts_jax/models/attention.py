"""Grouped-query attention over a read-only cache and a block of new tokens."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from tts_jax.models.block import Block
from tts_jax.models.cache import KeyValues
from tts_jax.models.config import ModelConfig
from tts_jax.models.layers import Linear, RMSNorm, join_heads, split_heads
from tts_jax.models.matmul import precision_of
from tts_jax.models.rope import Rotation
from tts_jax.models.softmax import Source, attend


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, input_size: int | None = None) -> None:
        self.head_dim, self.gated = config.head_dim, config.family.hybrid
        size, bias = input_size or config.hidden_size, config.attention_bias
        query_size = config.num_attention_heads * config.head_dim
        key_size = config.num_key_value_heads * config.head_dim
        self.q_proj = Linear(size, query_size * (1 + self.gated), bias=bias)
        self.k_proj = Linear(size, key_size, bias=bias)
        self.v_proj = Linear(size, key_size, bias=bias)
        self.o_proj = Linear(query_size, config.hidden_size, bias=bias)
        self.q_norm, self.k_norm = (
            RMSNorm(config.head_dim, config.rms_norm_eps, zero_centred=config.family.hybrid)
            if config.family.normalises_heads
            else None
            for _ in range(2)
        )

    def __call__(
        self,
        inputs: Float[Array, "B N in"],
        cached: KeyValues,
        block: Block,
        rotate: Rotation,
        *earlier: Source,
    ) -> tuple[Float[Array, "B N H"], KeyValues]:
        """Attends to the cache, the block, and any `earlier` entries that are kept apart from both."""
        projected = split_heads(self.q_proj(inputs), self.head_dim * (1 + self.gated))
        queries, gates = jnp.split(projected, [self.head_dim], axis=-1)
        queries = rotate(self.q_norm(queries) if self.q_norm else queries)
        fresh = self.entries(inputs, rotate, cached.keys.dtype)
        sources = ((cached, block.sees_cache), (fresh, block.sees_block), *earlier)
        mixed = attend(queries, sources, precision_of(self.k_proj.weight.get_value()))
        outputs = self.o_proj(join_heads(mixed * jax.nn.sigmoid(gates) if self.gated else mixed))
        return outputs, _after(outputs, fresh)

    def entries(self, inputs: Float[Array, "B N in"], rotate: Rotation, dtype: DTypeLike) -> KeyValues:
        keys, values = (split_heads(part(inputs), self.head_dim) for part in (self.k_proj, self.v_proj))
        keys = rotate(self.k_norm(keys) if self.k_norm else keys)
        return KeyValues(keys.astype(dtype), values.astype(dtype))


def _after(outputs: Float[Array, "B N H"], fresh: KeyValues) -> KeyValues:
    """The same entries, unless attention gave NaN, made to depend on the read of the cache.

    XLA copies a whole cache unless its write provably follows its read, and it drops
    `optimization_barrier` before it decides.
    """
    spoiled = jnp.isnan(outputs[:, None, :, :1])
    return jax.tree.map(lambda entries: jnp.where(spoiled, jnp.nan, entries), fresh)
