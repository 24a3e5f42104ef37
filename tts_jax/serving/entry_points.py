"""The decoder's functions as the host calls them: with the state donated, and the adapter kept apart."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from tts_jax.adapt.learner import Adapter, Examples, Learner, UpdateInfo
from tts_jax.core.rows import where_rows
from tts_jax.core.sampling import Sampling
from tts_jax.decoding.decoder import Decoder
from tts_jax.decoding.state import Rounds, State, Status
from tts_jax.drafters.base import Weights
from tts_jax.models.cache import Cache
from tts_jax.models.network import Tensors
from tts_jax.ops import Pages

Row = Int[Array, ""] | np.int32


class Restart(NamedTuple):
    """A row's next request. It keeps `length` tokens, after which its recurrent layers were `recurrences`."""

    length: Int[ArrayLike, ""]
    recurrences: Any
    key_data: UInt32[ArrayLike, "1 2"]
    sampling: Sampling


class Piece(NamedTuple):
    """`length` tokens of a prompt. Only the first piece obeys `restart`."""

    row: Row
    tokens: Int[ArrayLike, " W"]
    length: Int[ArrayLike, ""]
    is_first: Bool[Array, ""] | np.bool_
    restart: Restart

    @classmethod
    def of(
        cls, row: int, tokens: Int[np.ndarray, " P"], width: int, is_first: bool, restart: Restart
    ) -> Self:
        """Takes at most the first `width` tokens."""
        count = min(len(tokens), width)
        padded = np.pad(tokens[:count], (0, width - count))
        return cls(np.int32(row), padded, np.int32(count), np.bool_(is_first), restart)


@functools.partial(jax.jit, static_argnames=("decoder", "size", "capacity"))
def empty(
    weights: Weights,
    sampling: Sampling,
    length: Int[Array, ""],
    *,
    decoder: Decoder,
    size: int,
    capacity: int,
) -> State:
    """Idle rows, or with a `length`, rows to measure costs on, which seem to have read so many zeros."""
    state = decoder.empty(
        weights, jax.random.split(jax.random.key(0, impl="threefry2x32"), size), sampling, capacity
    )
    lengths = jnp.full(size, length, jnp.int32)
    state = jax.tree.map(
        lambda x: x._replace(lengths=jnp.maximum(lengths - 1, 0)) if isinstance(x, Cache) else x,
        state,
        is_leaf=lambda x: isinstance(x, Cache),
    )
    return state._replace(
        status=jnp.where(length > 0, Status.RUNNING, state.status),
        transcript=state.transcript._replace(lengths=lengths, prompt_lengths=lengths),
    )


@jax.jit
def recurrences(state: State, row: Row) -> Any:
    """A copy of a row's recurrent layers, as `Restart` takes them."""
    return _view(state.cache.recurrences, row, _shards(state))


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames="state")
def prefill(
    weights: Weights, state: State, served: Tensors | None, piece: Piece, *, decoder: Decoder
) -> State:
    """Reads a piece of a prompt into its row, and leaves the other rows as they are."""
    shards, restart = _shards(state), piece.restart
    rows, served = _view((state, served), piece.row, shards)
    chosen = jnp.arange(shards) == piece.row // (len(state.status) // shards)

    restarted = decoder.rewind(rows, jnp.full(shards, restart.length), restart.recurrences)._replace(
        keys=jax.random.wrap_key_data(jnp.tile(restart.key_data, (shards, 1)), impl="threefry2x32"),
        sampling=restart.sampling.per_row(shards),
    )
    rows = jax.tree.map(
        lambda new, old: old if _is_pool(old) else where_rows(chosen & piece.is_first, new, old),
        *(restarted, rows),
        is_leaf=_is_pool,
    )
    tokens, counts = jnp.tile(piece.tokens, (shards, 1)), jnp.where(chosen, piece.length, 0)
    rows = decoder.extend(weights, _serving(rows, served), tokens, counts)._replace(adapter=None)
    return jax.tree.map(lambda x, new: _put_back(x, new, piece.row), state, rows)


@functools.partial(jax.jit, static_argnames=("decoder", "width"), donate_argnames="state")
def catch_up(
    weights: Weights, state: State, served: Tensors | None, *, decoder: Decoder, width: int
) -> State:
    return decoder.catch_up(weights, _serving(state, served), width)._replace(adapter=None)


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames="state")
def rounds(
    weights: Weights,
    state: State,
    served: Tensors | None,
    ended: Bool[Array, " B"],
    min_gain: Float[Array, ""],
    *,
    decoder: Decoder,
) -> tuple[State, Rounds]:
    state = state._replace(status=jnp.where(ended, Status.IDLE, state.status))
    state, results = decoder.rounds(weights, _serving(state, served), min_gain)
    return state._replace(adapter=None), results


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames="adapter")
def update(
    weights: Weights,
    state: State,
    adapter: Adapter,
    chunks: tuple[Examples, ...],
    current: Bool[Array, "chunks B"],
    *,
    decoder: Decoder,
) -> tuple[Adapter | None, UpdateInfo]:
    """Examples that are not `current` are of an answer that has left its row, and its cache."""
    examples = jax.tree.map(lambda *parts: jnp.concatenate(parts), *chunks)
    kept = current.repeat(len(examples.importance) // len(chunks), axis=0)[..., None]
    examples = examples._replace(importance=examples.importance * kept, on_path=examples.on_path & kept)
    state, info = decoder.update(weights, state._replace(adapter=adapter), examples)
    return state.adapter, info


@functools.partial(jax.jit, static_argnames=("learner", "size"), donate_argnames="adapter")
def reset_adapter(weights: Weights, adapter: Adapter, row: Row, *, learner: Learner, size: int) -> Adapter:
    return where_rows(jnp.arange(size) == row, learner.init(weights, size), adapter)


def _is_pool(node: object) -> bool:
    return isinstance(node, Pages)


def _shards(state: State) -> int:
    return next(len(layer.keys) for layer in state.cache.layers if _is_pool(layer))


def _view[Rows](arrays: Rows, row: Row, shards: int) -> Rows:
    """`row`, and the row at its place in each other shard, so that no pool is ever cut or moved."""

    def take(x: Array) -> Array:
        if len(x) <= shards:
            return x
        by_shard = x.reshape(shards, len(x) // shards, *x.shape[1:])
        return jax.lax.dynamic_index_in_dim(by_shard, row % by_shard.shape[1], axis=1, keepdims=False)

    return jax.tree.map(take, arrays)


def _put_back(whole: Array, view: Array, row: Row) -> Array:
    if len(whole) == len(view):
        return view
    by_shard = whole.reshape(len(view), len(whole) // len(view), *whole.shape[1:])
    return jax.lax.dynamic_update_index_in_dim(by_shard, view, row % by_shard.shape[1], 1).reshape(
        whole.shape
    )


def _serving(state: State, served: Tensors | None) -> State:
    return state._replace(adapter=None if served is None else Adapter({}, served, ()))
