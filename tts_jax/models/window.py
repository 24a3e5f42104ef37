"""Attention to recent positions only, at a cost that does not grow with the cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tts_jax.models.block import Block
from tts_jax.models.cache import KeyValues


class Window(NamedTuple):
    """Each token sees those fewer than `size` positions away, or all if that is None.

    `spread` bounds how far past a block's least position lies any slot that the block sees.
    """

    size: int | None = None
    spread: int = 0

    def at_most(self, size: int | None) -> "Window":
        return self._replace(size=min(filter(None, (self.size, size)), default=None))

    def narrow(self, cached: KeyValues, block: Block) -> tuple[KeyValues, Block]:
        if self.size is None:
            return cached, block
        capacity = cached.keys.shape[2]
        span = min(self.size + self.spread, capacity)
        starts = jnp.clip(block.positions.min(-1) - self.size + 1, 0, capacity - span)

        def recent(values: Array) -> Array:
            return jax.vmap(lambda row, start: jax.lax.dynamic_slice_in_dim(row, start, span, 1))(
                values, starts
            )

        positions, slots = block.positions[..., None], starts[:, None, None] + jnp.arange(span)
        return jax.tree.map(recent, cached), block._replace(
            sees_cache=recent(block.sees_cache) & (positions - slots < self.size),
            sees_block=block.sees_block & (abs(positions - positions.mT) < self.size),
        )


WHOLE = Window()
