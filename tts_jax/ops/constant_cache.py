"""Attention over a cache that has no gradient, as when a drafter trains.

The queries' gradient then takes one more pass over the cache, and nothing of the first is kept.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tts_jax.ops import tiles
from tts_jax.ops.cpu import calls
from tts_jax.ops.dispatch import Operation
from tts_jax.ops.linear import contract
from tts_jax.ops.pages import KeyValues, Pages, Visible


class Attended(NamedTuple):
    """The mixed values, and the logarithm of the weight that they have together."""

    mixed: Float[Array, "B N heads D"]
    totals: Float[Array, "B N heads 1"]


@jax.custom_vjp
def attend(
    queries: Float[Array, "B N heads D"], pages: Pages, layer: Int[Array, ""], visible: Visible
) -> Attended:
    like = Attended(queries, queries[..., :1])
    return _attend(queries, pages, layer, visible, like=like)


def _forward(*arguments: Any) -> tuple[Attended, Any]:
    return (attended := attend(*arguments)), (arguments, attended)


def _backward(saved: Any, change: Attended) -> tuple[Array, None, None, None]:
    arguments, attended = saved
    baseline = (change.mixed * attended.mixed).sum(-1, keepdims=True) - change.totals
    return _slopes(*arguments, attended.totals, change.mixed, baseline, like=attended.mixed), None, None, None


attend.defvjp(_forward, _backward)


def attend_in_tiles(
    loop: tiles.Loop,
    queries: Float[Array, "B N heads D"],
    pages: Pages,
    layer: Int[Array, ""],
    visible: Visible,
) -> Attended:
    grouped = tiles.by_key_head(queries, pages)

    def add(sums: tiles.Sums, entries: KeyValues, sees: Bool[Array, "B N T"]) -> tiles.Sums:
        return sums.add(grouped, entries, sees)

    sums = tiles.over_cache(loop, add, tiles.Sums.empty(grouped), pages, layer, visible)
    empty = sums.weights == 0
    totals = jnp.where(empty, -jnp.inf, sums.highest + jnp.log(jnp.where(empty, 1, sums.weights)))
    return Attended(sums.mixed(), tiles.by_token(totals))


def slopes_in_tiles(
    loop: tiles.Loop,
    queries: Float[Array, "B N heads D"],
    pages: Pages,
    layer: Int[Array, ""],
    visible: Visible,
    totals: Float[Array, "B N heads 1"],
    change: Float[Array, "B N heads D"],
    baseline: Float[Array, "B N heads 1"],
) -> Float[Array, "B N heads D"]:
    """The queries' gradient, which is the sum of key * share * (value · `change` - `baseline`)."""
    grouped, totals, change, baseline = (
        tiles.by_key_head(x, pages) for x in (queries, totals, change, baseline)
    )

    def add(slopes: Array, entries: KeyValues, sees: Bool[Array, "B N T"]) -> Array:
        shares = jnp.where(
            sees[:, None, None], jnp.exp(tiles.scores(grouped, entries.keys, sees) - totals), 0
        )
        pulls = shares * (contract("bgqnd,btgd->bgqnt", change, entries.values) - baseline)
        return slopes + contract("bgqnt,btgd->bgqnd", pulls, entries.keys)

    slopes = tiles.over_cache(loop, add, jnp.zeros_like(grouped), pages, layer, visible)
    return tiles.by_token(slopes) * queries.shape[-1] ** -0.5


_attend, _slopes = (
    Operation(
        functools.partial(form, tiles.skipping),
        compiled=functools.partial(form, tiles.bounded),
        cuda=f"tts_jax.ops.cuda.attention:{kernel}",
        cpu=call,
    )
    for form, call, kernel in (
        (attend_in_tiles, calls.cached, "CACHE"),
        (slopes_in_tiles, calls.slopes, "SLOPES"),
    )
)
