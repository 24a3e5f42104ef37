"""The decoder's pure functions as the scheduler calls them.

A `State` is kept in three parts. The pools of the KV cache are shared by all requests. The rest of what
lives on the device belongs to some rows. What the host decides, its `Seats`, comes with every call.

A stripe is a state with one row for each pool, so that on a mesh no pool is ever cut or moved.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from tts_jax import ops
from tts_jax.adapt.learner import Adapter, Examples, UpdateInfo
from tts_jax.core.rows import where_rows
from tts_jax.core.sampling import Sampling
from tts_jax.core.steering import Opening, Steering
from tts_jax.core.transcript import Transcript
from tts_jax.decoding import logprobs
from tts_jax.decoding.decoder import Decoder
from tts_jax.decoding.state import Rounds, State, Status
from tts_jax.drafters.base import Proposal, Weights
from tts_jax.models.cache import PAGE_SIZE, Cache, WindowPages
from tts_jax.models.language_model import LanguageModel
from tts_jax.models.network import Tensors

Pools = State
"""With None for all but the pages."""

Rows = State
"""With None for the pages and for what `Seats` gives. It has an adapter only if each row has its own,
and the memory's tables only during a round."""


class Seats(NamedTuple):
    """Who sits in each row."""

    occupied: Bool[ArrayLike, " B"]
    table: Int[np.ndarray, "B J"]
    prompt_lengths: Int[ArrayLike, " B"]
    key_data: UInt32[np.ndarray, "B 2"]
    sampling: Sampling | None
    window_table: Int[np.ndarray, "B J"] | None = None


class Start(NamedTuple):
    """A text whose first `length` entries are in the cache, and `drafted` of them in the drafter's.

    The last of those pages is shared only in part, so each pool copies one page from `source` to `copy`.
    `in_windows` has the same two for any `WindowPages`.
    """

    tokens: Int[ArrayLike, " T"]
    length: Int[ArrayLike, ""]
    drafted: Int[ArrayLike, ""]
    source: Int[ArrayLike, " S"]
    copy: Int[ArrayLike, " S"]
    in_windows: tuple[Int[ArrayLike, " S"] | None, ...] = (None, None)


@functools.partial(jax.jit, static_argnames=("decoder", "shards", "pages", "window_pages"))
def empty_pools(
    weights: Weights, *, decoder: Decoder, shards: int, pages: int, window_pages: int | None = None
) -> Pools:
    cache = decoder.target.empty_cache(weights.target, shards, pages * PAGE_SIZE, window_pages)
    return _split(_empty(weights, decoder, shards, pages * PAGE_SIZE)._replace(cache=cache))[0]


@functools.partial(jax.jit, static_argnames=("decoder", "size", "capacity"))
def empty_rows(weights: Weights, *, decoder: Decoder, size: int, capacity: int) -> Rows:
    return _split(_empty(weights, decoder, size, capacity))[1]


@functools.partial(jax.jit, donate_argnames="pools")
def begin(pools: Pools, like: Rows, start: Start) -> tuple[Pools, Rows]:
    """A stripe that is ready for the rest of a prompt. Recurrent states and any adapter are `like`'s."""
    shards = len(like.status)
    length, drafted = jnp.full(shards, start.length), jnp.full(shards, start.drafted)
    slots = jnp.tile(jnp.arange(PAGE_SIZE), (shards, 1))

    def copy_page(pool: ops.Pages) -> ops.Pages:
        source, copy = start.in_windows if isinstance(pool, WindowPages) else (start.source, start.copy)
        pages = (jax.vmap(lambda held, page: held[:, page])(each, source) for each in pool)
        entries = ops.KeyValues(*(each.transpose(1, 0, 3, 2, 4) for each in pages))
        return ops.write(pool, jnp.asarray(copy)[:, None], entries, slots)

    stripe = like._replace(
        status=jnp.full_like(like.status, Status.IDLE),
        transcript=Transcript(jnp.tile(start.tokens, (shards, 1)), length, length),
        cache=like.cache._replace(lengths=length),
        drafter=_map_caches(lambda cache: cache._replace(lengths=drafted), like.drafter),
    )
    return jax.tree.map(copy_page, pools, is_leaf=_is_pool), stripe


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames=("pools", "rows"))
def prefill(
    weights: Weights,
    pools: Pools,
    rows: Rows,
    seats: Seats,
    served: Tensors | None,
    tokens: Int[Array, " W"],
    count: Int[Array, ""],
    *,
    decoder: Decoder,
) -> tuple[Pools, Rows, Float[Array, "W H"]]:
    """Reads the first `count` tokens into the occupied row of a stripe, and gives its hidden states."""
    state, counts = _join(pools, rows, seats, served), jnp.where(seats.occupied, count, 0)
    state, hidden = decoder.read(weights, state, jnp.tile(tokens, (len(counts), 1)), counts)
    return *_split(state), hidden[jnp.argmax(seats.occupied)]


@functools.partial(jax.jit, static_argnames="target")
def score(
    tensors: Tensors, hidden: Float[Array, "W H"], tokens: Int[Array, " W"], *, target: LanguageModel
) -> tuple[Float[Array, " W"], logprobs.Likeliest]:
    return logprobs.of_tokens(target.bind(tensors), hidden, tokens)


@functools.partial(jax.jit, static_argnames=("decoder", "width"), donate_argnames=("pools", "rows"))
def catch_up(
    weights: Weights,
    pools: Pools,
    rows: Rows,
    seats: Seats,
    served: Tensors | None,
    *,
    decoder: Decoder,
    width: int,
) -> tuple[Pools, Rows]:
    return _split(decoder.catch_up(weights, _join(pools, rows, seats, served), width))


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames=("pools", "rows"))
def decode(
    weights: Weights,
    pools: Pools,
    rows: Rows,
    seats: Seats,
    served: Tensors | None,
    min_gain: Float[Array, ""],
    *,
    decoder: Decoder,
) -> tuple[Pools, Rows, Rounds]:
    state, rounds = decoder.rounds(weights, _join(pools, rows, seats, served), min_gain)
    return *_split(state), rounds


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames=("pools", "rows"))
def draft(
    weights: Weights,
    pools: Pools,
    rows: Rows,
    seats: Seats,
    served: Tensors | None,
    min_gain: Float[Array, ""],
    opening: Opening,
    *,
    decoder: Decoder,
) -> tuple[Pools, Rows, Proposal]:
    """The first half of a round under grammars."""
    state, proposal = decoder.draft(weights, _join(pools, rows, seats, served), min_gain, opening)
    return *_split(state), proposal._replace(scratch=None)


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames=("pools", "rows"))
def settle(
    weights: Weights,
    pools: Pools,
    rows: Rows,
    seats: Seats,
    served: Tensors | None,
    proposal: Proposal | None,
    steering: Steering,
    *,
    decoder: Decoder,
) -> tuple[Pools, Rows, Rounds]:
    """The second half. With no `proposal`, the tree holds only what the grammars force."""
    state = _join(pools, rows, seats, served)
    tree = steering.tree
    tree = dataclasses.replace(tree, tokens=tree.tokens.at[:, 0].set(state.transcript.last_token()))
    state, outcome = decoder.settle(weights, state, proposal or Proposal(tree), steering._replace(tree=tree))
    return *_split(state), jax.tree.map(lambda x: x[None], outcome)


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames="adapter")
def update(
    weights: Weights,
    pools: Pools,
    rows: Rows,
    seats: Seats,
    adapter: Adapter,
    rounds: tuple[Examples, ...],
    current: Bool[Array, "S B"],
    *,
    decoder: Decoder,
) -> tuple[Adapter | None, UpdateInfo]:
    """Examples that are not `current` are of an answer that has left its row, and its cache."""
    examples, kept = jax.tree.map(lambda *parts: jnp.concatenate(parts), *rounds), current[..., None]
    examples = examples._replace(importance=examples.importance * kept, on_path=examples.on_path & kept)
    state, info = decoder.update(weights, _join(pools, rows, seats)._replace(adapter=adapter), examples)
    return state.adapter, info


@functools.partial(jax.jit, static_argnames="shards")
def take(rows: Rows, row: Int[Array, ""], *, shards: int) -> Rows:
    """The stripe that has `row` in it."""

    def of(x: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(_by_shard(x, shards), row % (len(x) // shards), 1, keepdims=False)

    return jax.tree.map(of, rows)


@functools.partial(jax.jit, donate_argnames="rows")
def put(rows: Rows, stripe: Rows, row: Int[Array, ""]) -> Rows:
    """Replaces `row` by the stripe's row of the same shard."""
    shards = len(stripe.status)
    shard, place = jnp.divmod(row, len(rows.status) // shards)
    stripe = where_rows(jnp.arange(shards) == shard, stripe, take(rows, row, shards=shards))

    def into(x: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(_by_shard(x, shards), new, place, 1).reshape(x.shape)

    return jax.tree.map(into, rows, stripe)


@functools.partial(jax.jit, static_argnames="decoder")
def fresh_slots(weights: Weights, *, decoder: Decoder) -> Array:
    return decoder.fresh_slots(weights)


@jax.jit
def copy[Arrays](arrays: Arrays) -> Arrays:
    """For what must outlast a call to which it is donated."""
    return jax.tree.map(jnp.copy, arrays)


def _empty(weights: Weights, decoder: Decoder, size: int, capacity: int) -> State:
    state = decoder.empty(weights, jax.random.split(jax.random.key(0), size), Sampling(), capacity)
    return state._replace(tables=None)


def _join(pools: Pools, rows: Rows, seats: Seats, served: Tensors | None = None) -> State:
    """An empty row has no text, so that nothing is read or written for it."""

    def unless_empty(values: Array, otherwise: int = 0) -> Array:
        return jnp.where(seats.occupied, values, otherwise)

    state = jax.tree.map(
        lambda pool, own: pool or own, pools, rows, is_leaf=lambda x: x is None or _is_pool(x)
    )
    state = _map_caches(
        lambda x: x._replace(table=jnp.asarray(seats.table), lengths=unless_empty(x.lengths)), state
    )
    tokens, lengths, _ = state.transcript
    return state._replace(
        keys=jax.random.wrap_key_data(jnp.asarray(seats.key_data), impl="threefry2x32"),
        sampling=cast(Sampling, seats.sampling),
        cache=state.cache._replace(window_table=jax.tree.map(jnp.asarray, seats.window_table)),
        status=unless_empty(state.status, Status.IDLE),
        transcript=Transcript(tokens, unless_empty(lengths), jnp.asarray(seats.prompt_lengths)),
        adapter=state.adapter if served is None else Adapter({}, served, ()),
    )


def _split(state: State) -> tuple[Pools, Rows]:
    nothing: Any = None
    own = state.adapter if state.adapter and state.adapter.parameters else None
    state = _map_caches(lambda cache: cache._replace(table=nothing, window_table=None), state)
    state = state._replace(keys=nothing, sampling=nothing)
    pools, rows = state._replace(adapter=None, tables=None), state._replace(adapter=own)
    return (
        jax.tree.map(lambda x: x if _is_pool(x) else None, pools, is_leaf=_is_pool),
        jax.tree.map(lambda x: None if _is_pool(x) else x, rows, is_leaf=_is_pool),
    )


def _map_caches[Tree](change: Callable[[Cache], Cache], tree: Tree) -> Tree:
    def is_cache(node: object) -> bool:
        return isinstance(node, Cache)

    return jax.tree.map(lambda x: change(x) if is_cache(x) else x, tree, is_leaf=is_cache)


def _is_pool(node: object) -> bool:
    return isinstance(node, ops.Pages)


def _by_shard(rows: Array, shards: int) -> Array:
    return rows.reshape(shards, len(rows) // shards, *rows.shape[1:])
