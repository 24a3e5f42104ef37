"""The KV cache's pool of pages, and the write to it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from tts_jax.ops.cpu import calls
from tts_jax.ops.dispatch import Operation


class KeyValues(NamedTuple):
    """The entries of N tokens, with G key heads of D channels, in float32."""

    keys: Float[Array, "*layers B N G D"]
    values: Float[Array, "*layers B N G D"]


class Pages(NamedTuple):
    """The entries of a stack of layers, in pages of P tokens.

    A page table [B, J] lists each row's pages in order. There are S pools, one for each shard of the
    batch, so that no row reads from another device: row b has its pages in pool b // (B / S).
    """

    keys: Float[Array, "S layers pages G P D"]
    values: Float[Array, "S layers pages G P D"]

    @property
    def page_size(self) -> int:
        return self.keys.shape[-2]


class Visible(NamedTuple):
    """What each of N queries attends to.

    Attributes:
        table: Each row's pages.
        starts: The first slot of the cache.
        ends: The slot after the last.
        dense: Any M earlier entries that are not in the cache, and then the queries' own.
    """

    table: Int[Array, "B J"]
    starts: Int[Array, "B N"]
    ends: Int[Array, "B N"]
    dense: Bool[Array, "B N M+N"]


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Under `jit` on a CPU, these take up memory only as they are written to."""
    like = jax.ShapeDtypeStruct(shape, dtype)
    return _zeros(like)(like=like)


@functools.cache
def _zeros(like: jax.ShapeDtypeStruct) -> Operation:
    return Operation(lambda: jnp.zeros(like.shape, like.dtype), cpu=functools.partial(calls.zeros, like))


@jax.named_scope("cache_write")
def write(pages: Pages, table: Int[Array, "B J"], entries: KeyValues, slots: Int[Array, "B N"]) -> Pages:
    """Stores every layer's entries at those slots of their rows. A slot outside the table is dropped.

    The other slots of a row must lie within N consecutive ones, in any order. The pages keep their type.
    """
    entries = jax.tree.map(lambda x: x.astype(jnp.float32), entries)
    plain = Pages(*pages)
    return type(pages)(*_write(plain, table.astype(jnp.int32), entries, slots.astype(jnp.int32), like=plain))


def reference(pages: Pages, table: Int[Array, "B J"], entries: KeyValues, slots: Int[Array, "B N"]) -> Pages:
    """One scatter for all layers, which a GPU does in place in one launch."""
    pools, layers, count = pages.keys.shape[:3]
    columns, offsets = jnp.divmod(slots, pages.page_size)
    inside = (columns >= 0) & (columns < table.shape[1])
    homes = jnp.where(inside, jnp.take_along_axis(table, columns, axis=1, mode="clip"), count)

    @functools.partial(jax.vmap, in_axes=(0, 2, 0, 0))
    def store(pool: Array, new: Float[Array, "T layers G D"], page: Array, offset: Array) -> Array:
        return pool.at[:, page, :, offset].set(new.astype(pool.dtype), mode="drop")

    def by_pool(new: Array) -> Float[Array, "T layers S G D"]:
        return new.reshape(layers, pools, -1, *new.shape[3:]).transpose(2, 0, 1, 3, 4)

    places = homes.reshape(pools, -1), offsets.reshape(pools, -1)
    return Pages(*(store(held, by_pool(new), *places) for held, new in zip(pages, entries, strict=True)))


def in_slices(pages: Pages, table: Int[Array, "B J"], entries: KeyValues, slots: Int[Array, "B N"]) -> Pages:
    """Replaces each page that a row writes to, in all layers at once. A TPU scatters token by token."""
    (batch, count), size, pools = slots.shape, pages.page_size, len(pages.keys)
    capacity, touched = table.shape[1] * size, (count + size - 2) // size + 1
    inside = (slots >= 0) & (slots < capacity)
    columns = jnp.where(inside, slots, capacity).min(1, keepdims=True) // size + jnp.arange(touched)
    homes = jnp.take_along_axis(table, columns, axis=1, mode="clip")
    wanted = (columns[..., None] * size + jnp.arange(size)).reshape(batch, -1, 1)
    hits = (wanted == slots[:, None]) & inside[:, None]

    def store(pool: Array, new: Float[Array, "T layers G P D"], written: Array, homes: Array) -> Array:
        def replace(place: Array, pool: Array) -> Array:
            held = jax.lax.dynamic_index_in_dim(pool, homes[place], axis=1, keepdims=False)
            page = jnp.where(written[place, :, None], new[place].astype(pool.dtype), held)
            return jax.lax.dynamic_update_index_in_dim(pool, page, homes[place], axis=1)

        return jax.lax.fori_loop(0, len(homes), replace, pool)

    def store_all(held: Array, new: Float[Array, "layers B N G D"]) -> Array:
        new = jax.vmap(lambda row, sources: row[:, sources], (1, 0), 1)(new, hits.argmax(-1))
        new = new.reshape(len(new), pools, -1, size, *new.shape[3:]).transpose(1, 2, 0, 4, 3, 5)
        each = (held, new, hits.any(-1).reshape(pools, -1, size), homes.reshape(pools, -1))
        # Under `vmap` a slice is a scatter again, though of one whole page for each device.
        return jax.vmap(store)(*each) if pools > 1 else store(*(x[0] for x in each))[None]

    return Pages(*map(store_all, pages, entries))


def _compiled(*arguments: Any) -> Pages:
    return jax.lax.platform_dependent(*arguments, tpu=in_slices, default=reference)


_write = Operation(reference, compiled=_compiled, cpu=calls.write)
