"""Holds a batch's state on the device, and runs compiled programs on it."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from tts_jax import hardware
from tts_jax.adapt.learner import Adapter, Examples, Learner, UpdateInfo
from tts_jax.drafters.base import Weights
from tts_jax.drafters.none import NoDrafter
from tts_jax.engine.decoder import Decoder
from tts_jax.engine.state import Rounds, State, Status
from tts_jax.models.network import Tensors
from tts_jax.planning.plan import Menu, Work
from tts_jax.runtime.defaults import DeviceDefaults
from tts_jax.runtime.programs import Programs, bytes_of
from tts_jax.sampling import Sampling


class Setup(NamedTuple):
    """What every batch of an engine runs with. The planner varies `decoder` within `menu`."""

    decoder: Decoder
    menu: Menu
    weights: Weights
    programs: Programs
    device: DeviceDefaults


class Worker:
    """Donates its state to every call, and returns without waiting for the device.

    Attributes:
        adapter: Kept apart from the state, so that programs which do not use it need not carry it.
            It is made when a program first needs it.
    """

    def __init__(
        self,
        setup: Setup,
        key_data: UInt32[np.ndarray, "B 2"],
        sampling: Sampling,
        capacity: int,
        adapter: Adapter | None = None,
    ) -> None:
        self._decoder, menu, self._weights, self._programs, device = setup
        self._frozen = dataclasses.replace(self._decoder, learner=None)
        self._size, self._width = len(key_data), device.prefill_chunk
        self._examples: collections.deque[Examples] = collections.deque(maxlen=menu.stride // menu.chunk)
        self._ready: dict[Work, jax.stages.Compiled] = {}
        self._unread = 0
        self.adapter = adapter
        self._state: State = self._allocate(_empty, self._weights, key_data, sampling, capacity=capacity)

    @property
    def capacity(self) -> int:
        return self._state.transcript.capacity

    def wait(self) -> None:
        jax.block_until_ready((self._state, self.adapter))

    def prefill(self, prompts: Sequence[Sequence[int]], adapted: bool) -> None:
        lengths, width = np.array([len(prompt) for prompt in prompts], np.int32), self._width
        padded = -(-lengths.max() // width) * width
        tokens = np.array([[*prompt, *[0] * (padded - len(prompt))] for prompt in prompts], np.int32)
        for start in range(0, padded, width):
            counts = np.clip(lengths - start, 0, width, dtype=np.int32)
            piece = (tokens[:, start : start + width], counts)
            self._state = self._call("prefill", _extend, adapted, *piece)

    def rounds(self, work: Work, ended: Bool[np.ndarray, " B"], min_gain: float) -> Rounds:
        decoder, resting = self._decoder_for(work), None
        if work.shape:
            self._catch_up(work.adapted)
        elif not decoder.drafter.taps:
            # Its state stays out of the program, which is then the one of plain decoding.
            resting, self._state = self._state.drafter, self._state._replace(drafter=None)
            self._unread += work.rounds * (resting is not None)

        arguments = (self._weights, self._state, self._served(work.adapted), ended, np.float32(min_gain))
        if work not in self._ready:
            purpose = f"{_describe(decoder)} for up to {self.capacity} tokens"
            self._ready[work] = self._programs.get(purpose, _rounds, *arguments, decoder=decoder)
        state, rounds = self._ready[work](*arguments)
        self._state = state if resting is None else state._replace(drafter=resting)
        if rounds.examples is not None:
            self._examples.append(rounds.examples)
        return rounds._replace(examples=None)

    def update(self) -> UpdateInfo:
        """Trains the adapter on the latest S rounds."""
        self.adapter, info = self._step(self.adapter)
        return info

    def audit(self) -> UpdateInfo:
        """What `update` would find if the drafter had its starting weights."""
        return self._step(self._fresh_adapter())[1]

    def grow(self, capacity: int) -> None:
        self._state = self._allocate(_grow, self._state, capacity=capacity)
        self._ready.clear()

    def _decoder_for(self, work: Work) -> Decoder:
        decoder = self._decoder if work.adapted else self._frozen
        if work.shape is None:
            resting = NoDrafter(decoder.drafter if decoder.drafter.taps else None)
            return dataclasses.replace(decoder, drafter=resting, stride=work.rounds)
        return dataclasses.replace(decoder, shape=work.shape, stride=work.rounds)

    def _catch_up(self, adapted: bool) -> None:
        for _ in range(0, self._unread, self._width):
            self._state = self._call("the drafter's prefill", _catch_up, adapted, width=self._width)
        self._unread = 0

    def _call(self, purpose: str, function: Any, adapted: bool, *more: Any, **static: Any) -> State:
        decoder = self._decoder if adapted else self._frozen
        arguments = (self._weights, self._state, self._served(adapted), *more)
        return self._programs.get(purpose, function, *arguments, decoder=decoder, **static)(*arguments)

    def _served(self, adapted: bool) -> Tensors | None:
        if not adapted:
            return None
        self.adapter = self.adapter or self._fresh_adapter()
        return self.adapter.served

    def _fresh_adapter(self) -> Adapter:
        static = {"learner": self._decoder.learner, "batch": self._size}
        program = self._programs.get("the adapter", _fresh_adapter, self._weights, **static)
        self._require_memory("an adapter and its optimiser", program)
        return program(self._weights)

    def _step(self, adapter: Adapter | None) -> tuple[Adapter, UpdateInfo]:
        arguments = (self._weights, self._state, adapter, tuple(self._examples))
        return self._programs.get("training", _update, *arguments, decoder=self._decoder)(*arguments)

    def _allocate(self, function: Any, *arguments: Any, capacity: int) -> State:
        program = self._programs.get(
            "the cache", function, *arguments, decoder=self._frozen, capacity=capacity
        )
        self._require_memory(f"a cache of {self._size} × {capacity} tokens", program)
        return program(*arguments)

    def _require_memory(self, wanted: str, program: jax.stages.Compiled) -> None:
        held = {id(x): x for x in jax.tree.leaves((self._weights, self.adapter, vars(self).get("_state")))}
        needs = {"what is loaded": bytes_of(held), wanted: bytes_of(program.out_info)}
        hardware.require_memory(needs, "lower the batch size or the number of tokens")


def _describe(decoder: Decoder) -> str:
    if isinstance(decoder.drafter, NoDrafter):
        return "plain decoding"
    return f"rounds of K {decoder.shape.drafts}, L {decoder.shape.length}"


def _serving(state: State, served: Tensors | None) -> State:
    return state._replace(adapter=None if served is None else Adapter({}, served, ()))


@functools.partial(jax.jit, static_argnames=("decoder", "capacity"))
def _empty(
    weights: Weights, key_data: UInt32[Array, "B 2"], sampling: Sampling, *, decoder: Decoder, capacity: int
) -> State:
    return decoder.empty(weights, jax.random.wrap_key_data(key_data, impl="threefry2x32"), sampling, capacity)


@functools.partial(jax.jit, static_argnames=("decoder", "capacity"))
def _grow(state: State, *, decoder: Decoder, capacity: int) -> State:
    return decoder.grow(state, capacity)


@functools.partial(jax.jit, static_argnames=("learner", "batch"))
def _fresh_adapter(weights: Weights, *, learner: Learner, batch: int) -> Adapter:
    return learner.init(weights, batch)


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames="state")
def _extend(
    weights: Weights,
    state: State,
    served: Tensors | None,
    tokens: Int[Array, "B W"],
    counts: Int[Array, " B"],
    *,
    decoder: Decoder,
) -> State:
    return decoder.extend(weights, _serving(state, served), tokens, counts)._replace(adapter=None)


@functools.partial(jax.jit, static_argnames=("decoder", "width"), donate_argnames="state")
def _catch_up(
    weights: Weights, state: State, served: Tensors | None, *, decoder: Decoder, width: int
) -> State:
    return decoder.catch_up(weights, _serving(state, served), width)._replace(adapter=None)


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames="state")
def _rounds(
    weights: Weights,
    state: State,
    served: Tensors | None,
    ended: Bool[Array, " B"],
    min_gain: Float[Array, ""],
    *,
    decoder: Decoder,
) -> tuple[State, Rounds]:
    state = state._replace(status=jnp.where(ended, Status.IDLE, state.status))
    state, rounds = decoder.rounds(weights, _serving(state, served), min_gain)
    return state._replace(adapter=None), rounds


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames="adapter")
def _update(
    weights: Weights, state: State, adapter: Adapter, chunks: tuple[Examples, ...], *, decoder: Decoder
) -> tuple[Adapter | None, UpdateInfo]:
    examples = jax.tree.map(lambda *parts: jnp.concatenate(parts), *chunks)
    state, info = decoder.update(weights, state._replace(adapter=adapter), examples)
    return state.adapter, info
