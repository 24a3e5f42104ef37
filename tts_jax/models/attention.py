"""Grouped-query attention over a read-only cache and a block of new tokens."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from tts_jax.models.block import Block
from tts_jax.models.cache import KeyValues
from tts_jax.models.config import ModelConfig
from tts_jax.models.layers import Linear, RMSNorm
from tts_jax.models.matmul import contract
from tts_jax.models.rope import Rotation


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, input_size: int | None = None) -> None:
        self.head_dim = config.head_dim
        size, bias = input_size or config.hidden_size, config.attention_bias
        query_size = config.num_attention_heads * config.head_dim
        key_size = config.num_key_value_heads * config.head_dim
        self.q_proj = Linear(size, query_size, bias=bias)
        self.k_proj = Linear(size, key_size, bias=bias)
        self.v_proj = Linear(size, key_size, bias=bias)
        self.o_proj = Linear(query_size, config.hidden_size, bias=bias)
        normalises = config.family.normalises_heads
        self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps) if normalises else None
        self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps) if normalises else None

    def __call__(
        self,
        inputs: Float[Array, "B N in"],
        cached: KeyValues,
        block: Block,
        rotate: Rotation,
        *earlier: tuple[KeyValues, Bool[Array, "B N M"]],
    ) -> tuple[Float[Array, "B N H"], KeyValues]:
        """Attends to the cache, the block, and any `earlier` entries that are kept apart from both."""
        queries = rotate(self._heads(self.q_proj(inputs), self.q_norm))
        fresh = self.entries(inputs, rotate, cached.keys.dtype)
        mixed = attend(queries, (cached, block.sees_cache), (fresh, block.sees_block), *earlier)
        return self.o_proj(mixed.swapaxes(1, 2).reshape(*inputs.shape[:2], -1)), _after(mixed, fresh)

    def entries(self, inputs: Float[Array, "B N in"], rotate: Rotation, dtype: DTypeLike) -> KeyValues:
        keys, values = self._heads(self.k_proj(inputs), self.k_norm), self._heads(self.v_proj(inputs), None)
        return KeyValues(rotate(keys).astype(dtype), values.astype(dtype))

    def _heads(self, projected: Float[Array, "B N heads*D"], norm: RMSNorm | None) -> Array:
        heads = projected.reshape(*projected.shape[:2], -1, self.head_dim).swapaxes(1, 2)
        return norm(heads) if norm else heads


def _after(mixed: Float[Array, "B heads N D"], fresh: KeyValues) -> KeyValues:
    """The same entries, unless attention gave NaN, made to depend on the read of the cache.

    XLA copies a whole cache unless its write provably follows its read, and it drops
    `optimization_barrier` before it decides.
    """
    spoiled = jnp.isnan(mixed[:, :1, :, :1])
    return jax.tree.map(lambda entries: jnp.where(spoiled, jnp.nan, entries), fresh)


def attend(
    queries: Float[Array, "B heads N D"], *sources: tuple[KeyValues, Bool[Array, "B N T"]]
) -> Float[Array, "B heads N D"]:
    """One softmax across several masked sources, which are never copied into one array."""
    batch, heads, size, head_dim = queries.shape
    groups = sources[0][0].keys.shape[1]
    grouped = queries.reshape(batch, groups, -1, head_dim) * head_dim**-0.5
    scores = [
        jnp.where(
            jnp.tile(visible, (1, heads // groups, 1))[:, None],
            contract("bgnd,bgtd->bgnt", grouped, source.keys),
            -jnp.inf,
        )
        for source, visible in sources
    ]
    highest = jnp.stack([part.max(-1, keepdims=True) for part in scores]).max(0)
    weights = [jnp.exp(part - jax.lax.stop_gradient(highest)) for part in scores]
    mixed = sum(
        contract("bgnt,bgtd->bgnd", part, source.values)
        for part, (source, _) in zip(weights, sources, strict=True)
    )
    total = sum(part.sum(-1, keepdims=True) for part in weights)
    return jnp.reshape(mixed / total, (batch, heads, size, head_dim))
