"""What a model remembers of the tokens that it has read.

A forward pass never writes here. It returns the entries of its block, and only those on the
accepted path are committed, so there is nothing to roll back.
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tts_jax import ops
from tts_jax.core.rows import next_slots, resized, where_rows

PAGE_SIZE = 32

SPARE_PAGE = 0
"""In an engine's cache it belongs to no row. A table lists it wherever it has no other."""


class WindowPages(ops.Pages):
    """The pool of sliding-window layers in an engine, which is smaller and has a table of its own."""

    __slots__ = ()


class Steps(NamedTuple):
    """The entries of a recurrent layer: what each token adds to the state that its parent left.

    Attributes:
        decays: The log of the share of the committed state that is left at each token, as two terms.
        inputs: Those of the convolution, by key head.
    """

    keys: Float[Array, "*layers B heads N Dk"]
    updates: Float[Array, "*layers B heads N Dv"]
    decays: Float[Array, "*layers B heads N 2"]
    inputs: Float[Array, "*layers B G N C"]


class Recurrence(NamedTuple):
    """The state of a recurrent layer, and the latest inputs of its convolution."""

    state: Float[Array, "B *layers heads Dk Dv"]
    recent: Float[Array, "B *layers G taps-1 C"]

    def advance(self, steps: Steps, counts: Int[Array, " B"]) -> "Recurrence":
        """Takes the first `counts` steps of a chain, in one layer."""
        places, counts = jnp.arange(steps.keys.shape[2])[:, None], counts[:, None, None, None]
        last = jnp.where(places == counts - 1, steps.decays, 0).sum(2, keepdims=True)
        since = (last - steps.decays).sum(-1, keepdims=True)
        keys = steps.keys * jnp.exp(jnp.where(places < counts, since, -jnp.inf))
        updates = jnp.where(places < counts, steps.updates, 0)
        kept = counts + jnp.arange(self.recent.shape[2])[:, None]
        return Recurrence(
            state=jnp.exp(last.sum(-1, keepdims=True)) * self.state
            + ops.contract("bhnk,bhnv->bhkv", keys, updates),
            recent=jnp.take_along_axis(jnp.concatenate([self.recent, steps.inputs], 2), kept, 2, mode="clip"),
        )


Entries = tuple[Any, ...]
"""`ops.KeyValues` or `Steps` for each slot, with a leading axis of layers."""


class Cache(NamedTuple):
    """Every array has rows on its leading axis, except that the rows of a shard share a pool.

    So row b alone is `x[b * len(x) // B]` of each. Pages past a row's length may hold anything.

    Attributes:
        layers: `ops.Pages` or a `Recurrence` for each slot.
        table: Each row's pages.
        window_table: The same for any `WindowPages`. Only those within a row's window need be right.
    """

    layers: tuple[Any, ...]
    table: Int[Array, "B J"]
    lengths: Int[Array, " B"]
    window_table: Int[Array, "B J"] | None = None

    @property
    def recurrences(self) -> dict[int, Recurrence]:
        return {slot: layer for slot, layer in enumerate(self.layers) if isinstance(layer, Recurrence)}

    def table_of(self, slot: int) -> Int[Array, "B J"]:
        is_windowed = self.window_table is not None and isinstance(self.layers[slot], WindowPages)
        return cast(Array, self.window_table) if is_windowed else self.table

    def blank_entries(self, count: int) -> Entries:
        """Zeros in the shape of the entries of `count` tokens, for a model of attention alone."""
        shapes = (pages.keys.shape for pages in self.layers)
        zeros = (
            jnp.zeros((layers, len(self.table), count, heads, size))
            for _, layers, _, heads, _, size in shapes
        )
        return tuple(ops.KeyValues(each, each) for each in zeros)

    def append(self, entries: Entries, counts: Int[Array, " B"]) -> "Cache":
        """Commits the first `counts` entries of a block."""
        return self._store(entries, next_slots(self.lengths, counts, _size(entries)), entries, counts)

    def commit(self, entries: Entries, path: Int[Array, "B W"], counts: Int[Array, " B"]) -> "Cache":
        """Commits the entries of the first `counts` nodes of a path through a tree."""
        depths = jnp.arange(path.shape[1])[:, None]
        is_at = (path[..., None] == jnp.arange(_size(entries))) & (depths < counts[:, None, None])
        slots = jnp.where(is_at, self.lengths[:, None, None] + depths, -1).max(1)
        along_path = jax.vmap(lambda new, nodes: new[:, :, nodes], (1, 0), 1)
        chains = {
            slot: jax.tree.map(lambda x: along_path(x, path), entries[slot]) for slot in self.recurrences
        }
        return self._store(entries, slots, chains, counts)

    def resize(self, capacity: int) -> "Cache":
        """Adds pages to the end of each pool, or drops them there."""
        batch, pools = len(self.table), next(len(x.keys) for x in self.layers if isinstance(x, ops.Pages))
        table = fixed_table(batch, capacity, pools)
        layers = (
            jax.tree.map(lambda pool: resized(pool, table.size // pools, axis=2), held)
            if isinstance(held, ops.Pages)
            else held
            for held in self.layers
        )
        return Cache(tuple(layers), table, self.lengths)

    def rewind(self, lengths: Int[Array, " B"], recurrences: dict[int, Recurrence]) -> "Cache":
        """Keeps at most `lengths` tokens. `recurrences` are the states after them, unless they are none."""
        lengths, layers = jnp.clip(lengths, 0, self.lengths), dict(enumerate(self.layers))
        layers |= where_rows(lengths > 0, recurrences, jax.tree.map(jnp.zeros_like, recurrences))
        return self._replace(layers=tuple(layers.values()), lengths=lengths)

    def _store(
        self, entries: Entries, slots: Int[Array, "B N"], chains: Any, counts: Int[Array, " B"]
    ) -> "Cache":
        """Attention's `entries` go to `slots`. Recurrent layers take `counts` steps of their `chains`."""
        advance = jax.vmap(Recurrence.advance, (1, 0, None), 1)
        layers = (
            ops.write(held, self.table_of(slot), entries[slot], slots)
            if isinstance(held, ops.Pages)
            else advance(held, chains[slot], counts)
            for slot, held in enumerate(self.layers)
        )
        return self._replace(layers=tuple(layers), lengths=self.lengths + counts)


def pages_for(capacity: int) -> int:
    return -(-capacity // PAGE_SIZE)


def fixed_table(batch: int, capacity: int, pools: int) -> Int[Array, "B J"]:
    """The rows of a pool take its pages in turn, so short texts touch only its start."""
    rows = batch // pools
    return rows * jnp.arange(pages_for(capacity)) + jnp.arange(batch)[:, None] % rows


def _size(entries: Entries) -> int:
    return next(each.keys.shape[2] for each in entries if isinstance(each, ops.KeyValues))
