"""Drives one batch of prompts through the device, a step at a time."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from tts_jax import hardware
from tts_jax.adapt.learner import Adapter
from tts_jax.drafters.base import Weights
from tts_jax.engine.decoder import Decoder
from tts_jax.engine.state import State, Status, StepInfo
from tts_jax.runtime.defaults import DeviceDefaults
from tts_jax.runtime.programs import Programs, Rehearsal
from tts_jax.runtime.request import Request, stack_sampling
from tts_jax.sampling import Sampling

# Each bucket is compiled apart, so the smallest is kept for batches that cannot outgrow it.
_SMALLEST_BUCKET, _USUAL_FIRST_BUCKET = 256, 512


class Setup(NamedTuple):
    """What every batch of an engine runs with."""

    decoder: Decoder
    weights: Weights
    programs: Programs
    device: DeviceDefaults


class Batch:
    """Owns the state of `size` rows, and donates it to every call. Spare rows stay idle."""

    def __init__(self, setup: Setup, requests: Sequence[Request], size: int, adapter: Adapter | None) -> None:
        self._decoder, self._weights, self._programs, self._device = setup
        self._prompts = [request.tokens for request in requests] + [[]] * (size - len(requests))
        rows = [*requests, *[requests[0]] * (size - len(requests))]
        self._lengths = np.array([len(prompt) for prompt in self._prompts], np.int32)
        self._final_lengths = self._lengths + [row.max_tokens for row in rows]
        self._ended = self._lengths == 0

        arguments = (self._weights, np.stack([row.key_data for row in rows]), stack_sampling(rows), adapter)
        empty = self._allocator(_empty, *arguments, capacity=self._bucket())

        def rehearse(step: jax.stages.Compiled) -> None:
            throwaway = empty(*arguments)._replace(status=np.full(size, Status.RUNNING, np.int32))
            jax.block_until_ready(step(self._weights, throwaway, self._ended))

        self._step = self._step_program(empty.out_info, rehearse)
        self._state: State = empty(*arguments)

    @property
    def adapter(self) -> Adapter | None:
        return self._state.adapter

    def prefill(self) -> None:
        width = self._device.prefill_chunk
        padded = -(-self._lengths.max() // width) * width
        tokens = np.array([[*prompt, *[0] * (padded - len(prompt))] for prompt in self._prompts], np.int32)
        arguments = (self._weights, self._state, tokens[:, :width], self._lengths)
        extend = self._programs.get("prefill", _extend, *arguments, decoder=self._decoder)
        for start in range(0, padded, width):
            counts = np.clip(self._lengths - start, 0, width, dtype=np.int32)
            self._state = extend(self._weights, self._state, tokens[:, start : start + width], counts)
        jax.block_until_ready(self._state)

    def steps(self) -> Iterator[StepInfo]:
        """Yields each step's results, as NumPy arrays, until every row has ended."""
        launched: collections.deque[StepInfo] = collections.deque()
        while not self._ended.all():
            if (capacity := self._bucket()) > self._state.transcript.capacity:
                self._state = self._allocator(_grow, self._state, capacity=capacity)(self._state)
                self._step = self._step_program(self._state)
            while len(launched) <= self._device.runs_ahead:
                self._state, info = self._step(self._weights, self._state, self._ended.copy())
                launched.append(jax.copy_to_host_async(info))
            info = jax.device_get(launched.popleft())
            self._lengths += info.rounds.counts.sum(0)
            self._ended |= np.asarray(info.rounds.status[-1]) != Status.RUNNING
            yield info

    def end(self, row: int) -> None:
        """Ends a row for a reason that only the host can see."""
        self._ended[row] = True

    def _bucket(self) -> int:
        """The power of two that holds all that the steps not yet read may add."""
        shape = self._decoder.shape
        rounds = self._decoder.stride * (1 + self._device.runs_ahead)
        headroom = rounds * (shape.length + 1) + shape.drafts * shape.length
        needed = np.minimum(self._lengths + headroom, self._final_lengths)[~self._ended].max()
        least = _SMALLEST_BUCKET if self._final_lengths.max() <= _SMALLEST_BUCKET else _USUAL_FIRST_BUCKET
        return max(least, 1 << int(needed - 1).bit_length())

    def _step_program(self, state: State, rehearse: Rehearsal | None = None) -> jax.stages.Compiled:
        purpose = f"decoding for up to {state.transcript.capacity} tokens"
        arguments = (self._weights, state, self._ended)
        return self._programs.get(purpose, _step, *arguments, rehearse=rehearse, decoder=self._decoder)

    def _allocator(self, function: Any, *arguments: Any, capacity: int) -> jax.stages.Compiled:
        """A program that makes a state, if that state will fit beside what is already held."""
        program = self._programs.get(
            "the cache", function, *arguments, decoder=self._decoder, capacity=capacity
        )
        held = {id(x): x for x in jax.tree.leaves((self._weights, arguments))}
        wanted = f"a cache of {len(self._ended)} × {capacity} tokens"
        needs = {"what is loaded": _bytes_of(held), wanted: _bytes_of(program.out_info)}
        hardware.require_memory(needs, "lower the batch size or the number of tokens")
        return program


def _bytes_of(arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


@functools.partial(jax.jit, static_argnames=("decoder", "capacity"))
def _empty(
    weights: Weights,
    key_data: UInt32[Array, "B 2"],
    sampling: Sampling,
    adapter: Adapter | None,
    *,
    decoder: Decoder,
    capacity: int,
) -> State:
    keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    return decoder.empty(weights, keys, sampling, capacity, adapter)


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames="state")
def _extend(
    weights: Weights, state: State, tokens: Int[Array, "B W"], counts: Int[Array, " B"], *, decoder: Decoder
) -> State:
    return decoder.extend(weights, state, tokens, counts)


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames="state")
def _step(
    weights: Weights, state: State, ended: Bool[Array, " B"], *, decoder: Decoder
) -> tuple[State, StepInfo]:
    return decoder.step(weights, state._replace(status=jnp.where(ended, Status.IDLE, state.status)))


@functools.partial(jax.jit, static_argnames=("decoder", "capacity"))
def _grow(state: State, *, decoder: Decoder, capacity: int) -> State:
    return decoder.grow(state, capacity)
