"""The input of a forward pass: some tokens, and what each of them may attend to."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tts_jax import ops
from tts_jax.core.tree import Tree
from tts_jax.models.cache import Cache
from tts_jax.models.spec import LayerSpec


class Block(NamedTuple):
    """Padding sees nothing and is embedded as zeros, so it stays zero, and a CPU's kernels skip it.

    Attributes:
        starts: The first slot of the cache that each token sees.
        ends: The slot after the last.
        dense: Its ancestors among any M earlier entries outside the cache, and among the block's own.
    """

    tokens: Int[Array, "B N"]
    positions: Int[Array, "B N"]
    starts: Int[Array, "B N"]
    ends: Int[Array, "B N"]
    dense: Bool[Array, "B N M+N"]

    @classmethod
    def after(
        cls,
        tokens: Int[Array, "B N"],
        prefix_lengths: Int[Array, "B #N"],
        ancestry: Bool[Array, "#B N M+N"],
        real: Bool[Array, "B #N"],
    ) -> Self:
        """Each `real` token follows the first `prefix_lengths` slots of the cache, then its ancestors."""
        real = jnp.broadcast_to(real, tokens.shape)
        dense = ancestry & real[..., None]
        ends = jnp.where(real, jnp.maximum(prefix_lengths, 0), 0)
        return cls(tokens, prefix_lengths + dense.sum(-1) - 1, jnp.zeros_like(ends), ends, dense)

    @classmethod
    def from_text(
        cls, tokens: Int[Array, "B N"], cache: Cache, counts: Int[Array, " B"] | None = None
    ) -> Self:
        """Tokens after the first `counts` are padding."""
        size = tokens.shape[1]
        real = jnp.arange(size) < (size if counts is None else counts[:, None])
        return cls.after(tokens, cache.lengths[:, None], jnp.tri(size, dtype=bool), real)

    @classmethod
    def from_tree(cls, tree: Tree, cache: Cache, live: Bool[Array, " B"] | None = None) -> Self:
        real = tree.valid if live is None else tree.valid & live[:, None]
        return cls.after(tree.tokens, cache.lengths[:, None], tree.ancestry(), real)

    def zero_padding(self, values: Float[Array, "B N H"]) -> Float[Array, "B N H"]:
        return jnp.where(self.dense.any(-1, keepdims=True), values, 0)

    def within(self, window: int | None, from_root: bool = False) -> Self:
        """Hides what is `window` or more positions before each token, or before the end of its cache."""
        if window is None:
            return self
        starts = jnp.clip(
            self.ends - window if from_root else self.positions + 1 - window, self.starts, self.ends
        )
        if from_root or window >= self.dense.shape[-1]:
            return self._replace(starts=starts)
        # Ancestors are in order, so counting back through them gives their distance.
        distances = jax.lax.cumsum(self.dense.astype(jnp.int32), axis=2, reverse=True) - 1
        return self._replace(starts=starts, dense=self.dense & (distances < window))

    def visible(self, cache: Cache, spec: LayerSpec, slot: int = 0) -> ops.Visible:
        *_, starts, ends, dense = self.within(spec.window, spec.window_from_root)
        return ops.Visible(cache.table_of(slot), starts, ends, dense if spec.causal else dense | dense.mT)
