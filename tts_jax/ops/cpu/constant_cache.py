"""The two kernels of attention's gradient over a constant cache. Both reuse the tiles of `attention`."""

import dataclasses
import operator
from collections.abc import Callable

from llvmlite import ir

from tts_jax.ops.cpu import vectors
from tts_jax.ops.cpu.attention import _BLOCK, _Block, _Call
from tts_jax.ops.cpu.ffi import Frame
from tts_jax.ops.cpu.formats import Format
from tts_jax.ops.cpu.language import (
    BOOL,
    F32,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    ceil_div,
    clip,
    constant,
    intrinsic,
    local,
    loop,
    minimum,
    select,
    vector,
)
from tts_jax.ops.cpu.pages import Pool
from tts_jax.ops.cpu.threads import Team


@dataclasses.dataclass(frozen=True)
class Cached:
    format: Format

    def emit(self, team: Team, frame: Frame) -> None:
        """(keys, values, table, layer, queries, starts, ends) → the mixed values, and [B, N, heads, 2].

        That holds each query's highest score and its weight relative to it, or zeros if it sees nothing.
        """
        _run(team, frame, self.format, _CachedBlock, frame.results(2)[1].data(F32))


@dataclasses.dataclass(frozen=True)
class Slopes:
    format: Format

    def emit(self, team: Team, frame: Frame) -> None:
        """The same arguments, and (totals, change, baseline) → the queries' gradient."""
        _run(team, frame, self.format, _SlopesBlock, *(each.data(F32) for each in frame.arguments(10)[7:]))


def _run(team: Team, frame: Frame, format: Format, block: Callable[..., _Block], *more: Pointer) -> None:
    keys, values, table, layer, queries, starts, ends = frame.arguments(7)
    pool, (batch, tokens, heads, _) = Pool.of(keys, values, table, format), queries.last(4)
    unread = queries.data(F32)
    call = _Call(
        queries=queries.data(F32),
        fresh=[unread] * 2,
        earlier=[unread] * 2,
        starts=starts.data(I32),
        ends=ends.data(I32),
        sees_dense=unread.view(I8),
        sinks=unread,
        results=frame.results(1)[0].data(F32),
        pool=pool,
        layer=clip(layer.data(I32)[0].astype(I64), 0, pool.layers - 1),
        tokens=tokens,
        # This leaves no dense entries, not even the queries' own.
        older=0 - tokens,
        shared=heads // pool.groups,
        has_sinks=constant(0),
    )
    items = batch * pool.groups * ceil_div(tokens * call.shared, _BLOCK)
    team.run(frame, items, lambda item, call, *more: block(format, call, item, *more).attend(), call, *more)


class _CachedBlock(_Block):
    def __init__(self, format: Format, call: _Call, item: Value, totals: Pointer) -> None:
        super().__init__(format, call, item)
        self.totals = totals
        with loop(self.first, minimum(self.first + _BLOCK, call.tokens * call.shared)) as place:
            totals[2 * (self._offset(place) // call.pool.channels)] = constant([0, 0], vector(F32, 2))

    def _write_result(self, query: Value) -> None:
        super()._write_result(query)
        home = self.totals + 2 * (self._offset(self.places[query]) // self.call.pool.channels)
        home[0] = self.highest[query]
        home[1] = vectors.fold(operator.add, (self.weights + query * self.lanes).load(self.lanes))


class _SlopesBlock(_Block):
    """Goes over each tile twice: to score the keys, and then to score the values and mix the keys."""

    def __init__(
        self, format: Format, call: _Call, item: Value, totals: Pointer, change: Pointer, baseline: Pointer
    ) -> None:
        super().__init__(format, call, item)
        self.totals, self.change, self.baseline = totals, change, baseline
        self.changes = local(F32, (_BLOCK + 4) * self.width)
        self.shares, self.own_baseline = local(F32, _BLOCK * self.tile), local(F32, _BLOCK)
        self.scores_keys = True

    def _read_queries(self) -> tuple[Value, Value, Value]:
        """Nothing fades, as `highest` is already the total. `weights` only scales the result."""
        count, start, end = super()._read_queries()
        channels, step = self.call.pool.channels, self.lanes * self.depth
        (self.changes + count * self.width).clear(3 * self.width)
        with loop(0, count) as query:
            offset = self._offset(self.places[query])
            self.highest[query] = self.totals[offset // channels]
            self.own_baseline[query], self.fading[query] = self.baseline[offset // channels], 1
            self.weights[query * self.lanes] = intrinsic("llvm.sqrt", F32, channels.astype(F32))
            with loop(0, self.width, step) as channel:
                floats = (self.change + (offset + channel)).load(step, channels - channel)
                self.changes[query * self.width + channel // self.depth] = self._operands(floats)
        return count, start, end

    def _add_tile(self, count: Value, size: Value, upcoming: list[Pointer]) -> None:
        super()._add_tile(count, constant(0), upcoming)
        self.scores_keys, self.queries, self.stored = False, self.changes, self.stored[::-1]
        self._rearrange(size)
        super()._add_tile(count, size, upcoming)

    def _mask_scores(self, query: Value) -> None:
        """That waits until a share has been multiplied, since an unseen value may be anything."""

    def _share_out(self, query: Value) -> None:
        home, shares = self.scores + query * self.tile, self.shares + query * self.tile
        if self.scores_keys:
            shares[0] = vectors.exp(home.load(self.tile) - self.highest[query])
            return
        pulls = shares.load(self.tile) * (home.load(self.tile) - self.own_baseline[query])
        sees = self.masks[query].astype(ir.IntType(self.tile)).bitcast(vector(BOOL, self.tile))
        pulls, step = select(sees, pulls, 0), self.lanes * self.depth
        for start in range(0, self.tile, step):
            home[start // self.depth] = self._operands(pulls[start : start + step])
