"""The input of a forward pass: some tokens, and what each of them may attend to."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from tts_jax.models.cache import Cache
from tts_jax.tree import Tree


class Block(NamedTuple):
    tokens: Int[Array, "B N"]
    positions: Int[Array, "B N"]
    sees_cache: Bool[Array, "B N T"]
    sees_block: Bool[Array, "B N N"]

    @classmethod
    def after(
        cls,
        tokens: Int[Array, "B N"],
        prefix_lengths: Int[Array, "B #N"],
        ancestry: Bool[Array, "#B N N"],
        capacity: int,
    ) -> Self:
        """Each token follows the first `prefix_lengths` slots of the cache, then its ancestors."""
        prefix_lengths = jnp.broadcast_to(prefix_lengths, tokens.shape)
        return cls(
            tokens=tokens,
            positions=prefix_lengths + ancestry.sum(-1) - 1,
            sees_cache=jnp.arange(capacity) < prefix_lengths[..., None],
            sees_block=jnp.broadcast_to(ancestry, (*tokens.shape, tokens.shape[1])),
        )

    @classmethod
    def from_text(cls, tokens: Int[Array, "B N"], cache: Cache) -> Self:
        causal = jnp.tri(tokens.shape[1], dtype=bool)
        return cls.after(tokens, cache.lengths[:, None], causal, cache.capacity)

    @classmethod
    def from_tree(cls, tree: Tree, cache: Cache) -> Self:
        return cls.after(tree.tokens, cache.lengths[:, None], tree.ancestry(), cache.capacity)
