"""What a model remembers of the tokens that it has read.

A forward pass never writes here. It returns the entries of its block, and only those on the
accepted path are committed, so there is nothing to roll back.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tts_jax.models.matmul import contract
from tts_jax.rows import next_slots, resized, where_rows


class KeyValues(NamedTuple):
    """The entries of one attention layer, with G key heads of D channels."""

    keys: Float[Array, "B G T D"]
    values: Float[Array, "B G T D"]

    def write(self, entries: Self, slots: Int[Array, "B N"]) -> Self:
        store = jax.vmap(lambda held, new, at: held.at[:, at].set(new, mode="drop"))
        return jax.tree.map(lambda held, new: store(held, new, slots), self, entries)


class Steps(NamedTuple):
    """The entries of a recurrent layer: what each token adds to the state that its parent left.

    Attributes:
        decays: The log of the share of the committed state that is left at each token, as two terms.
        inputs: Those of the convolution, by key head.
    """

    keys: Float[Array, "B heads N Dk"]
    updates: Float[Array, "B heads N Dv"]
    decays: Float[Array, "B heads N 2"]
    inputs: Float[Array, "B G N C"]


class Recurrence(NamedTuple):
    """The state of a recurrent layer, and the latest inputs of its convolution."""

    state: Float[Array, "B heads Dk Dv"]
    recent: Float[Array, "B G taps-1 C"]

    def advance(self, steps: Steps, counts: Int[Array, " B"]) -> "Recurrence":
        """Takes the first `counts` steps of a chain."""
        places, counts = jnp.arange(steps.keys.shape[2])[:, None], counts[:, None, None, None]
        last = jnp.where(places == counts - 1, steps.decays, 0).sum(2, keepdims=True)
        since = (last - steps.decays).sum(-1, keepdims=True)
        keys = steps.keys * jnp.exp(jnp.where(places < counts, since, -jnp.inf))
        updates = jnp.where(places < counts, steps.updates, 0)
        kept = counts + jnp.arange(self.recent.shape[2])[:, None]
        return Recurrence(
            state=jnp.exp(last.sum(-1, keepdims=True)) * self.state
            + contract("bhnk,bhnv->bhkv", keys, updates),
            recent=jnp.take_along_axis(jnp.concatenate([self.recent, steps.inputs], 2), kept, 2, mode="clip"),
        )


Entries = tuple[Any, ...]
"""`KeyValues` or `Steps` for each layer."""


class Cache(NamedTuple):
    """Separate arrays for each layer, since XLA would copy a stacked one to update it.

    Attributes:
        layers: `KeyValues` or a `Recurrence` for each.
    """

    layers: tuple[Any, ...]
    lengths: Int[Array, " B"]

    @property
    def capacity(self) -> int:
        return next(layer.keys.shape[2] for layer in self.layers if isinstance(layer, KeyValues))

    @property
    def recurrences(self) -> dict[int, Recurrence]:
        return {place: layer for place, layer in enumerate(self.layers) if isinstance(layer, Recurrence)}

    def write(self, entries: Entries, slots: Int[Array, "B N"]) -> Self:
        """Stores attention's `entries` at `slots` and leaves the lengths. Slots past the end are dropped."""
        layers = (held.write(new, slots) for held, new in zip(self.layers, entries, strict=True))
        return self._replace(layers=tuple(layers))

    def append(self, entries: Entries, counts: Int[Array, " B"]) -> "Cache":
        """Commits the first `counts` entries of a block."""
        slots = next_slots(self.lengths, counts, entries[0].keys.shape[2])
        layers = (
            held.write(new, slots) if isinstance(held, KeyValues) else held.advance(new, counts)
            for held, new in zip(self.layers, entries, strict=True)
        )
        return Cache(tuple(layers), self.lengths + counts)

    def commit(self, entries: Entries, path: Int[Array, "B W"], counts: Int[Array, " B"]) -> "Cache":
        """Commits the entries of the first `counts` nodes of a path through a tree."""
        along_path = jax.vmap(lambda new, nodes: new[:, nodes])
        return self.append(jax.tree.map(lambda new: along_path(new, path), entries), counts)

    def resize(self, capacity: int) -> Self:
        return self._replace(layers=self._with_slots(lambda held: resized(held, capacity, axis=2)))

    def rewind(self, lengths: Int[Array, " B"], recurrences: dict[int, Recurrence]) -> "Cache":
        """Keeps at most `lengths` tokens. `recurrences` are the states after them, unless they are none."""
        lengths = jnp.clip(lengths, 0, self.lengths)
        # Attention gives a stale slot no weight, but a NaN in it would still get through.
        kept = jnp.arange(self.capacity)[:, None] < lengths[:, None, None, None]
        layers = dict(enumerate(self._with_slots(lambda held: jnp.where(kept, held, 0))))
        layers |= where_rows(lengths > 0, recurrences, jax.tree.map(jnp.zeros_like, recurrences))
        return Cache(tuple(layers.values()), lengths)

    def _with_slots(self, change: Callable[[Array], Array]) -> tuple[Any, ...]:
        return tuple(jax.tree.map(change, x) if isinstance(x, KeyValues) else x for x in self.layers)
