"""Holds a batch's state on the device, and runs compiled programs on it."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from tts_jax.adapt.learner import Adapter, Examples, UpdateInfo, fresh_adapter
from tts_jax.core.sampling import Sampling
from tts_jax.core.tree import NO_TOKEN
from tts_jax.decoding.decoder import Decoder
from tts_jax.decoding.state import Rounds, State
from tts_jax.drafters.base import Weights
from tts_jax.drafters.none import NoDrafter
from tts_jax.loading.defaults import DeviceDefaults
from tts_jax.models.network import Tensors
from tts_jax.planning.plan import Menu, Work
from tts_jax.serving import entry_points
from tts_jax.serving.entry_points import Piece, Restart
from tts_jax.serving.programs import Call, Programs
from tts_jax.serving.request import Request
from tts_jax.text.tokenizer import shared_prefix

_Taught = tuple[Examples, Bool[np.ndarray, " B"]]
"""A chunk's examples, and the rows whose answer is still the one that they came from."""


class Setup(NamedTuple):
    """What a batch runs with. The planner varies `decoder` within `menu`.

    Attributes:
        load: If `weights` are only shapes, gives the arrays. A worker calls it while it first compiles.
    """

    decoder: Decoder
    menu: Menu
    weights: Weights
    programs: Programs
    device: DeviceDefaults
    load: Callable[[], Weights] | None = None


class _Snapshot(NamedTuple):
    """A row's recurrent layers when its transcript had `length` tokens."""

    length: int
    recurrences: Any


class Worker:
    """Donates its state to every call, and returns without waiting for the device.

    Attributes:
        adapter: Kept apart from the state, so that programs which do not use it need not carry it.
            It is made when a program first needs it.
    """

    def __init__(
        self, setup: Setup, sampling: Sampling, size: int, capacity: int, adapter: Adapter | None = None
    ) -> None:
        self._decoder, menu, self._weights, self._programs, device, self._load = setup
        self._frozen = dataclasses.replace(self._decoder, learner=None)
        self._endless = sampling._replace(
            temperature=np.ones(1, np.float32),
            max_tokens=np.full(1, 2**30, np.int32),
            end_tokens=np.full_like(sampling.end_tokens, NO_TOKEN),
        )
        self._size, self._device = size, device
        self._chunks_per_update = menu.stride // menu.chunk
        self._examples: collections.deque[_Taught] = collections.deque(maxlen=self._chunks_per_update)
        self._snapshots: dict[int, _Snapshot] = {}
        self._unread = 0
        self.capacity, self.adapter = capacity, adapter
        narrow = self._widths[0]
        self._catch_up_width = max(narrow // size, min(narrow, 16))

    @functools.cached_property
    def state(self) -> State:
        return self._programs.run(self._empty())

    def wait(self) -> None:
        jax.block_until_ready((self.state, self.adapter))

    def prepare(self, works: Sequence[Work], trains: bool) -> None:
        """Compiles all that it takes to admit requests and run `works`, with updates if it `trains`."""
        with self._programs.preparing() as prepare:
            state, ended = prepare(self._empty()), np.zeros(self._size, bool)
            adapter = prepare(self._fresh_adapter()) if any(work.adapted for work in works) else None
            if adapter and self._adapts_by_request:
                prepare(self._reset_adapter(adapter, 0))
            recurrences = state.cache.recurrences and prepare(self._recurrences(state, 0))
            restart = Restart(np.int32(0), recurrences, np.zeros((1, 2), np.uint32), self._endless)
            pieces = [Piece.of(0, np.zeros(0, np.int32), width, True, restart) for width in self._widths]
            rests = any(map(self._rests, works)) and state.drafter is not None
            # The quick programs come first, so that they compile while the slow ones are traced.
            for work in sorted(works, key=lambda work: work.shape is not None):
                served = adapter.served if adapter and work.adapted else None
                for piece in pieces if work.shape else ():
                    prepare(self._prefill(state, served, piece))
                if work.shape and rests:
                    prepare(self._catch_up(state, served))
                examples = prepare(self._rounds(state, served, work, ended, 0))[1].examples
                if trains and work.adapted:
                    prepare(self._update(state, adapter, [(examples, ended)] * self._chunks_per_update))
            if self._load:
                self._weights = self._load()

    @contextlib.contextmanager
    def on_dummy_text(self, length: int) -> Iterator[None]:
        """Sets every row running, to be timed. Afterwards they are empty, and the adapter is as before."""
        self._clear()
        # The planner may be part of the way to an update, whose examples must all have one shape.
        adapter, self.adapter, examples = self.adapter, None, self._examples.copy()
        try:
            self.state = self._programs.run(self._empty(length))
            yield
        finally:
            self._clear()
            self.adapter, self._examples = adapter, examples

    def grow(self, capacity: int) -> None:
        """Empties the rows, since the budget has no room for a copy."""
        self._clear()
        self.capacity = capacity

    def admit(self, row: int, request: Request, adapted: bool) -> None:
        """Reads a prompt into a row, past the start that it shares with the last."""
        self._forget(row, adapter_too=not request.turn)
        kept, recurrences = self._reusable(row, request.tokens)
        restart = Restart(np.int32(kept), recurrences, request.key_data, request.sampling)
        for start, end in itertools.pairwise((kept, max(kept, request.lasting), len(request.tokens))):
            for place, width in _passes(start, end, *self._widths):
                piece = Piece.of(row, request.tokens[place:end], width, place == kept, restart)
                self.state = self._programs.run(self._prefill(self.state, self._served(adapted), piece))
            if start < end == request.lasting:
                self._snapshots[row] = _Snapshot(end, self._programs.run(self._recurrences(self.state, row)))

    def rounds(self, work: Work, ended: Bool[np.ndarray, " B"], min_gain: float) -> Rounds:
        served = self._served(work.adapted)
        if work.shape:
            for _ in range(0, self._unread, self._catch_up_width):
                self.state = self._programs.run(self._catch_up(self.state, served))
            self._unread = 0
        state, rounds = self._programs.run(self._rounds(self.state, served, work, ended, min_gain))
        if self._rests(work) and self.state.drafter is not None:
            state, self._unread = state._replace(drafter=self.state.drafter), self._unread + work.rounds
        self.state = state
        if rounds.examples is not None:
            self._examples.append((rounds.examples, ~ended))
        return rounds._replace(examples=None)

    def update(self) -> UpdateInfo:
        """Trains the adapter on the latest S rounds."""
        self.adapter, info = self._programs.run(self._update(self.state, self.adapter, self._examples))
        return info

    def audit(self) -> UpdateInfo:
        """What `update` would find if the drafter had its starting weights."""
        fresh = self._programs.run(self._fresh_adapter())
        return self._programs.run(self._update(self.state, fresh, self._examples))[1]

    def _clear(self) -> None:
        # The old cache goes before the next is made, so that there are never two.
        vars(self).pop("state", None)
        for _, current in self._examples:
            current[:] = False
        self._snapshots.clear()
        self._unread = 0

    def _forget(self, row: int, adapter_too: bool) -> None:
        """Drops what a row's last answer would teach, and under scope "request" what it has taught."""
        for _, current in self._examples:
            current[row] = False
        if adapter_too and self.adapter and self._adapts_by_request:
            self.adapter = self._programs.run(self._reset_adapter(self.adapter, row))

    def _reusable(self, row: int, tokens: Int[np.ndarray, " P"]) -> _Snapshot:
        """How many tokens need not be read again, and the recurrent states after them."""
        state, snapshot = self.state, self._snapshots.pop(row, None)
        held, length, cached = (x[row] for x in jax.device_get((*state.transcript[:2], state.cache.lengths)))
        shared = shared_prefix(held[:length], tokens[:-1])
        if not state.cache.recurrences:
            return _Snapshot(shared, state.cache.recurrences)
        if shared != cached + 1 and snapshot and snapshot.length <= shared:
            return snapshot
        latest = self._programs.run(self._recurrences(state, row))
        return _Snapshot(shared if shared == cached + 1 else 0, latest)

    def _served(self, adapted: bool) -> Tensors | None:
        if not adapted:
            return None
        self.adapter = self.adapter or self._programs.run(self._fresh_adapter())
        return self.adapter.served

    @property
    def _widths(self) -> tuple[int, int]:
        return self._device.prefill_widths(self.capacity, bool(self._decoder.target.config.recurrent_layers))

    @property
    def _adapts_by_request(self) -> bool:
        return self._decoder.learner is not None and self._decoder.learner.scope == "request"

    def _rests(self, work: Work) -> bool:
        """Whether the drafter's state stays out of the program, which is then that of plain decoding."""
        return not (work.shape or self._decoder.drafter.taps)

    def _empty(self, length: int = 0) -> Call:
        static = {"decoder": self._frozen, "size": self._size, "capacity": self.capacity}
        return Call(entry_points.empty, (self._weights, self._endless, np.int32(length)), static)

    def _recurrences(self, state: State, row: int) -> Call:
        return Call(entry_points.recurrences, (state, np.int32(row)))

    def _prefill(self, state: State, served: Tensors | None, piece: Piece) -> Call:
        arguments = (self._weights, state, served, piece)
        return Call(entry_points.prefill, arguments, {"decoder": self._decoder_with(served)})

    def _catch_up(self, state: State, served: Tensors | None) -> Call:
        static = {"decoder": self._decoder_with(served), "width": self._catch_up_width}
        return Call(entry_points.catch_up, (self._weights, state, served), static)

    def _rounds(
        self, state: State, served: Tensors | None, work: Work, ended: Bool[np.ndarray, " B"], min_gain: float
    ) -> Call:
        decoder = dataclasses.replace(self._decoder_with(served), stride=work.rounds)
        if work.shape:
            decoder = dataclasses.replace(decoder, shape=work.shape)
        else:
            resting = NoDrafter(decoder.drafter if decoder.drafter.taps else None)
            decoder = dataclasses.replace(decoder, drafter=resting)
        state = state._replace(drafter=None) if self._rests(work) else state
        arguments = (self._weights, state, served, ended, np.float32(min_gain))
        return Call(entry_points.rounds, arguments, {"decoder": decoder})

    def _update(self, state: State, adapter: Adapter | None, examples: Iterable[_Taught]) -> Call:
        chunks, current = zip(*examples, strict=True)
        arguments = (self._weights, state, adapter, chunks, np.stack(current))
        return Call(entry_points.update, arguments, {"decoder": self._decoder})

    def _fresh_adapter(self) -> Call:
        return Call(fresh_adapter, (self._weights,), {"learner": self._decoder.learner, "batch": self._size})

    def _reset_adapter(self, adapter: Adapter, row: int) -> Call:
        static = {"learner": self._decoder.learner, "size": self._size}
        return Call(entry_points.reset_adapter, (self._weights, adapter, np.int32(row)), static)

    def _decoder_with(self, served: Tensors | None) -> Decoder:
        return self._frozen if served is None else self._decoder


def _passes(start: int, end: int, narrow: int, wide: int) -> Iterator[tuple[int, int]]:
    """Where each pass of prefill starts, and its width. A wide one that is mostly padding does not pay."""
    while start < end:
        width = wide if end - start > max(narrow, wide // 4) else narrow
        yield start, width
        start += width
