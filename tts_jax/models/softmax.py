"""Attention's one softmax across several masked sources, which are never copied into one array."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from tts_jax import hardware
from tts_jax.models.cache import KeyValues
from tts_jax.models.matmul import against_keys, contract

Source = tuple[KeyValues, Bool[Array, "B N T"]]

# Tiles cost a copy, and a loop to compile. Only a piece of a long prompt repays them.
_MOST_UNTILED_QUERIES, _MOST_UNTILED_SLOTS, _LARGEST_TILE = 32, 512, 512


class _Sums(NamedTuple):
    """Over some of the sources. Weights are relative to that of the highest score so far."""

    highest: Float[Array, "B G M 1"]
    weights: Float[Array, "B G M 1"]
    values: Float[Array, "B G M D"]


def attend(queries: Float[Array, "B heads N D"], sources: tuple[Source, ...], precision: DTypeLike) -> Array:
    """The first source is the cache. A CPU, which keeps it in float32, may round it to `precision`."""
    if queries.shape[2] <= _MOST_UNTILED_QUERIES or sources[0][1].shape[2] <= _MOST_UNTILED_SLOTS:
        return at_once(queries, sources)
    tiled = functools.partial(in_tiles, precision if hardware.cpu_multiplies_bfloat16() else jnp.float32)
    return jax.lax.platform_dependent(queries, sources, cpu=tiled, default=at_once)


def at_once(queries: Float[Array, "B heads N D"], sources: tuple[Source, ...]) -> Array:
    sums = _sums(_grouped(queries, sources), sources)
    return (sums.values / sums.weights).reshape(queries.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def in_tiles(dtype: DTypeLike, queries: Float[Array, "B heads N D"], sources: tuple[Source, ...]) -> Array:
    """Reads only as much of the cache as is visible, in tiles whose scores stay in the CPU's own cache."""
    (cached, visible), grouped = sources[0], _grouped(queries, sources)
    slots = jnp.arange(capacity := visible.shape[2])
    size = min(capacity // 4, _LARGEST_TILE)

    def add_tile(index: Array, sums: _Sums) -> _Sums:
        # The last tile may overlap the one before it.
        tile = functools.partial(
            jax.lax.dynamic_slice_in_dim, start_index=index * size, slice_size=size, axis=2
        )
        entries = jax.tree.map(lambda held: tile(held).astype(dtype), cached)
        return _sums(grouped, ((entries, tile(visible & (slots >= index * size))),), sums)

    tiles = jnp.where(visible, slots // size + 1, 0).max()
    # A finite start, for a query that sees the cache alone.
    nothing = _Sums(*jnp.array([jnp.finfo(jnp.float32).min, 0, 0]))
    sums = jax.lax.fori_loop(0, tiles, add_tile, _sums(grouped, sources[1:], nothing))
    return (sums.values / sums.weights).reshape(queries.shape)


# A loop of unknown length has no gradient.
in_tiles.defjvp(lambda _, primals, tangents: jax.jvp(at_once, primals, tangents))


def _grouped(queries: Float[Array, "B heads N D"], sources: tuple[Source, ...]) -> Float[Array, "B G M D"]:
    batch, groups, _, head_dim = sources[0][0].keys.shape
    return queries.reshape(batch, groups, -1, head_dim) * head_dim**-0.5


def _sums(
    grouped: Float[Array, "B G M D"], sources: tuple[Source, ...], before: _Sums | None = None
) -> _Sums:
    scores = [
        jnp.where(
            jnp.tile(visible, (1, grouped.shape[2] // visible.shape[1], 1))[:, None],
            against_keys(grouped, source.keys),
            -jnp.inf,
        )
        for source, visible in sources
    ]
    peaks = [part.max(-1, keepdims=True) for part in scores] + ([before.highest] if before else [])
    highest = jax.lax.stop_gradient(functools.reduce(jnp.maximum, peaks))
    shares = [jnp.exp(part - highest) for part in scores]
    weights = [part.sum(-1, keepdims=True) for part in shares]
    values = [
        contract("bgnt,bgtd->bgnd", part, source.values)
        for part, (source, _) in zip(shares, sources, strict=True)
    ]
    if before:
        fading = jnp.exp(before.highest - highest)
        weights, values = [*weights, before.weights * fading], [*values, before.values * fading]
    return _Sums(highest, functools.reduce(jnp.add, weights), functools.reduce(jnp.add, values))
