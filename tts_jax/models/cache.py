"""What a model remembers of the tokens that it has read.

A forward pass never writes here. It returns the entries of its block, and only those on the
accepted path are committed, so there is nothing to roll back.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tts_jax.rows import next_slots


class KeyValues(NamedTuple):
    """The entries of one attention layer, with G key heads of D channels."""

    keys: Float[Array, "B G T D"]
    values: Float[Array, "B G T D"]


Entries = tuple[KeyValues, ...]


class Cache(NamedTuple):
    """Separate arrays for each layer, since XLA would copy a stacked one to update it."""

    layers: Entries
    lengths: Int[Array, " B"]

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[2]

    def write(self, entries: Entries, slots: Int[Array, "B N"]) -> Self:
        """Stores `entries` at `slots` and leaves the lengths. Slots past the end are dropped."""
        store = jax.vmap(lambda held, new, at: held.at[:, at].set(new, mode="drop"))
        layers = jax.tree.map(lambda held, new: store(held, new, slots), self.layers, entries)
        return self._replace(layers=layers)

    def append(self, entries: Entries, counts: Int[Array, " B"]) -> Self:
        """Commits the first `counts` entries of a block."""
        slots = next_slots(self.lengths, counts, entries[0].keys.shape[2])
        return self.write(entries, slots)._replace(lengths=self.lengths + counts)

    def commit(self, entries: Entries, path: Int[Array, "B W"], counts: Int[Array, " B"]) -> Self:
        """Commits the entries of the first `counts` nodes of a path through a tree."""
        along_path = jax.vmap(lambda new, nodes: new[:, nodes])
        return self.append(jax.tree.map(lambda new: along_path(new, path), entries), counts)

    def grow(self, capacity: int) -> Self:
        padding = ((0, 0), (0, 0), (0, capacity - self.capacity), (0, 0))
        return self._replace(layers=jax.tree.map(lambda held: jnp.pad(held, padding), self.layers))
