"""Operations on a batch in which each row goes its own way."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped


def where_rows[Rows](chosen: Bool[Array, " B"], new: Rows, old: Rows) -> Rows:
    """The `chosen` rows of `new`, and the other rows of `old`, in every array of a pytree."""
    return jax.tree.map(lambda x, y: jnp.where(chosen.reshape(-1, *[1] * (y.ndim - 1)), x, y), new, old)


def gather_rows(values: Shaped[Array, "B N ..."], indices: Int[Array, "B ..."]) -> Array:
    """Indexes each row of `values` by that row of `indices`."""
    return jax.vmap(lambda row, index: row[index])(values, indices)


def resized(values: Shaped[Array, "..."], size: int, axis: int) -> Shaped[Array, "..."]:
    """Cut short along `axis`, or padded there with zeros."""
    padding = [(0, size - length if each == axis else 0, 0) for each, length in enumerate(values.shape)]
    return jax.lax.pad(values, jnp.zeros((), values.dtype), padding)


def next_slots(lengths: Int[Array, " B"], counts: Int[Array, " B"], width: int) -> Int[Array, "B W"]:
    """Where to append `counts` entries of a block. The rest point past any buffer, to be dropped."""
    offsets = jnp.arange(width)
    return offsets + jnp.where(offsets < counts[:, None], lengths[:, None], 2**30)


def append_rows(
    buffer: Shaped[Array, "B T"],
    lengths: Int[Array, " B"],
    block: Shaped[Array, "B W"],
    counts: Int[Array, " B"],
) -> Shaped[Array, "B T"]:
    """Writes the first `counts` entries of `block` after the first `lengths` of `buffer`."""
    rows = jnp.arange(len(block))[:, None]
    return buffer.at[rows, next_slots(lengths, counts, block.shape[1])].set(block, mode="drop")
