"""Holds a batch's state on the device, and runs compiled programs on it."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Int

from tts_jax.adapt.learner import Adapter, Examples, UpdateInfo, fresh_adapter
from tts_jax.drafters.base import Weights
from tts_jax.drafters.none import NoDrafter
from tts_jax.engine.decoder import Decoder
from tts_jax.engine.state import Rounds, State
from tts_jax.models.cache import Recurrence
from tts_jax.models.network import Tensors
from tts_jax.planning.plan import Menu, Work
from tts_jax.runtime import entry_points
from tts_jax.runtime.defaults import DeviceDefaults
from tts_jax.runtime.programs import Programs
from tts_jax.runtime.request import Request
from tts_jax.sampling import Sampling
from tts_jax.text.tokenizer import shared_prefix

_Given = TypeVar("_Given")


class Setup(NamedTuple):
    """What a batch runs with. The planner varies `decoder` within `menu`."""

    decoder: Decoder
    menu: Menu
    weights: Weights
    programs: Programs
    device: DeviceDefaults


class _Snapshot(NamedTuple):
    """A row's recurrent layers when its transcript had `length` tokens."""

    length: int
    recurrences: dict[int, Recurrence]


class Worker:
    """Donates its state to every call, and returns without waiting for the device.

    Attributes:
        adapter: Kept apart from the state, so that programs which do not use it need not carry it.
            It is made when a program first needs it.
    """

    def __init__(
        self,
        setup: Setup,
        sampling: Sampling,
        size: int,
        capacity: int,
        adapter: Adapter | None = None,
        *,
        running: bool = False,
    ) -> None:
        self._decoder, menu, self._weights, self._programs, device = setup
        self._frozen = dataclasses.replace(self._decoder, learner=None)
        self._size, self._width, self._long_width = size, device.prefill_chunk, device.long_prefill_chunk
        self._examples: collections.deque[tuple[Examples, Bool[np.ndarray, " B"]]] = collections.deque(
            maxlen=menu.stride // menu.chunk
        )
        self._ready: dict[Work, jax.stages.Compiled] = {}
        self._snapshots: dict[int, _Snapshot] = {}
        self._unread = 0
        self.adapter = adapter
        arguments = (self._weights, sampling, np.bool_(running))
        self.state: State = self._programs.run(
            "the cache", entry_points.empty, *arguments, decoder=self._frozen, size=size, capacity=capacity
        )

    @property
    def capacity(self) -> int:
        return self.state.transcript.capacity

    def wait(self) -> None:
        jax.block_until_ready((self.state, self.adapter))

    def resize(self, capacity: int) -> None:
        if capacity != self.capacity:
            static = {"decoder": self._frozen, "capacity": capacity}
            self.state = self._programs.run("the cache", entry_points.resize, self.state, **static)
            self._ready.clear()

    def admit(self, row: int, request: Request, adapted: bool) -> None:
        """Reads a prompt into a row, apart from the others, past the start that it shares with the last."""
        run, index = functools.partial(self._programs.run, "admission"), np.int32(row)
        self._forget(index, adapter_too=not request.turn)
        alone = run(entry_points.take_row, self.state, index) if self._size > 1 else self.state
        kept, snapshot = self._reusable(row, alone, request.tokens)
        settings = (np.array([kept], np.int32), snapshot, request.key_data, request.sampling)
        alone = run(entry_points.restart, alone, *settings, decoder=self._frozen)
        if request.lasting > kept:
            alone = self._extend(alone, index, request.tokens[kept : request.lasting], adapted)
            kept, copied = request.lasting, run(entry_points.take_row, alone.cache.recurrences, index)
            self._snapshots[row] = _Snapshot(kept, copied)
        alone = self._extend(alone, index, request.tokens[kept:], adapted)
        self.state = run(entry_points.put_row, self.state, index, alone) if self._size > 1 else alone

    def preparing(self, work: Work) -> contextlib.AbstractContextManager[None]:
        """Compiles `work` while the block runs."""
        arguments = self._arguments(work, np.zeros(self._size, bool), 0)
        return self._program(self._programs.meanwhile, work, arguments)

    def rounds(self, work: Work, ended: Bool[np.ndarray, " B"], min_gain: float) -> Rounds:
        if work.shape:
            self._catch_up(work.adapted)
        arguments = self._arguments(work, ended, min_gain)
        if work not in self._ready:
            self._ready[work] = self._program(self._programs.get, work, arguments)
        state, rounds = self._ready[work](*arguments)
        if self._rests(work) and self.state.drafter is not None:
            state, self._unread = state._replace(drafter=self.state.drafter), self._unread + work.rounds
        self.state = state
        if rounds.examples is not None:
            self._examples.append((rounds.examples, ~ended))
        return rounds._replace(examples=None)

    def update(self) -> UpdateInfo:
        """Trains the adapter on the latest S rounds."""
        self.adapter, info = self._step(self.adapter)
        return info

    def audit(self) -> UpdateInfo:
        """What `update` would find if the drafter had its starting weights."""
        return self._step(self._fresh_adapter())[1]

    def _forget(self, row: np.int32, adapter_too: bool) -> None:
        """Drops what a row's last answer would teach, and under scope "request" what it has taught."""
        for _, current in self._examples:
            current[row] = False
        learner = self._decoder.learner
        if adapter_too and self.adapter and learner and learner.scope == "request":
            reset = (entry_points.reset_adapter, self._weights, self.adapter, row)
            self.adapter = self._programs.run("the adapter", *reset, learner=learner, size=self._size)

    def _reusable(
        self, row: int, alone: State, tokens: Int[np.ndarray, " P"]
    ) -> tuple[int, dict[int, Recurrence] | None]:
        """How many tokens need not be read again, and the recurrent states to go back to for that."""
        (held,), (length,), (cached,) = jax.device_get((*alone.transcript[:2], alone.cache.lengths))
        shared, snapshot = shared_prefix(held[:length], tokens[:-1]), self._snapshots.pop(row, None)
        if not alone.cache.recurrences or shared == cached + 1:
            return shared, None
        return snapshot if snapshot and snapshot.length <= shared else (0, None)

    def _extend(self, alone: State, row: np.int32, tokens: Int[np.ndarray, " P"], adapted: bool) -> State:
        width = self._long_width if len(tokens) > 2 * self._long_width else self._width
        for start in range(0, len(tokens), width):
            piece = tokens[start : start + width]
            padded, counts = np.pad(piece, (0, width - len(piece)))[None], np.array([len(piece)], np.int32)
            alone = self._call("prefill", entry_points.extend, alone, adapted, row, padded, counts)
        return alone

    def _rests(self, work: Work) -> bool:
        """Whether the drafter's state stays out of the program, which is then that of plain decoding."""
        return not (work.shape or self._decoder.drafter.taps)

    def _arguments(self, work: Work, ended: Bool[np.ndarray, " B"], min_gain: float) -> tuple[Any, ...]:
        state = self.state._replace(drafter=None) if self._rests(work) else self.state
        return self._weights, state, self._served(work.adapted), ended, np.float32(min_gain)

    def _program(self, ask: Callable[..., _Given], work: Work, arguments: tuple[Any, ...]) -> _Given:
        purpose = f"{_describe(work)} for up to {self.capacity} tokens"
        return ask(purpose, entry_points.rounds, *arguments, decoder=self._decoder_for(work))

    def _decoder_for(self, work: Work) -> Decoder:
        decoder = self._decoder if work.adapted else self._frozen
        if work.shape is None:
            resting = NoDrafter(decoder.drafter if decoder.drafter.taps else None)
            return dataclasses.replace(decoder, drafter=resting, stride=work.rounds)
        return dataclasses.replace(decoder, shape=work.shape, stride=work.rounds)

    def _catch_up(self, adapted: bool) -> None:
        width = max(self._width // self._size, min(self._width, 16))
        for _ in range(0, self._unread, width):
            self.state = self._call(
                "the drafter's prefill", entry_points.catch_up, self.state, adapted, width=width
            )
        self._unread = 0

    def _call(
        self, purpose: str, function: Any, state: State, adapted: bool, *more: Any, **static: Any
    ) -> State:
        decoder = self._decoder if adapted else self._frozen
        arguments = (self._weights, state, self._served(adapted), *more)
        return self._programs.run(purpose, function, *arguments, decoder=decoder, **static)

    def _served(self, adapted: bool) -> Tensors | None:
        if not adapted:
            return None
        self.adapter = self.adapter or self._fresh_adapter()
        return self.adapter.served

    def _fresh_adapter(self) -> Adapter:
        static = {"learner": self._decoder.learner, "batch": self._size}
        return self._programs.run("the adapter", fresh_adapter, self._weights, **static)

    def _step(self, adapter: Adapter | None) -> tuple[Adapter, UpdateInfo]:
        chunks, current = zip(*self._examples, strict=True)
        arguments = (self._weights, self.state, adapter, chunks, np.stack(current))
        return self._programs.run("training", entry_points.update, *arguments, decoder=self._decoder)


def _describe(work: Work) -> str:
    return f"rounds of K {work.shape.drafts}, L {work.shape.length}" if work.shape else "plain decoding"
