"""Several processes that run one command. Process 0 leads: it reads, decides, prints and writes."""

import itertools
import pickle
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils

from tts_jax.errors import Error

_FIRST_MESSAGE, _HEADER = 1024, 8
# Heartbeats end a process that has lost another, so a wait needs no limit of its own.
_MILLISECONDS_TO_WAIT = 2**31 - 1

_messages = itertools.count()


def leads() -> bool:
    return jax.process_index() == 0


def agreed[Value](value: Value) -> Value:
    """The leader's value. Every process must call this at the same point."""
    if jax.process_count() == 1:
        return value
    body = pickle.dumps(value) if leads() else b""
    message = len(body).to_bytes(_HEADER) + body
    received = _broadcast(message, _FIRST_MESSAGE)
    if (size := _HEADER + int.from_bytes(received[:_HEADER])) > _FIRST_MESSAGE:
        # Each size is a program of its own.
        received = _broadcast(message, 1 << size.bit_length())
    return pickle.loads(received[_HEADER:size])


def announced[Value](value: Value) -> Value:
    """As `agreed`, for a small value. It uses no device, so it does not wait for a running program.

    Nor does the leader wait for the others.
    """
    if jax.process_count() == 1:
        return value
    client, key = _coordinator(), f"tts-jax/{next(_messages)}"
    if leads():
        for process in range(1, jax.process_count()):
            client.key_value_set_bytes(f"{key}/{process}", pickle.dumps(value))
        return value
    body = client.blocking_key_value_get_bytes(key := f"{key}/{jax.process_index()}", _MILLISECONDS_TO_WAIT)
    client.key_value_delete(key)
    return pickle.loads(body)


def rank_among_equals(value: str) -> tuple[int, int]:
    """This process's place among those that give the same value, and their number. It opens no device."""
    client, key, own = _coordinator(), f"tts-jax/{next(_messages)}", global_state.process_id
    client.key_value_set(f"{key}/{own}", value)
    equal = [
        client.blocking_key_value_get(f"{key}/{process}", _MILLISECONDS_TO_WAIT) == value
        for process in range(global_state.num_processes)
    ]
    return sum(equal[:own]), sum(equal)


def from_leader[Value](produce: Callable[[], Value]) -> Value:
    """Runs `produce` on the leader alone. Its result, or the user's fault that it found, reaches all."""
    if jax.process_count() == 1:
        return produce()
    outcome: object = None
    try:
        outcome = produce() if leads() else None
    except Error as error:
        outcome = error
    if isinstance(outcome := agreed(outcome), Error):
        raise outcome
    return outcome  # type: ignore[return-value]


def _coordinator() -> Any:
    """The client of the key-value store that `jax.distributed` runs, which has no public name."""
    return global_state.client


def _broadcast(message: bytes, size: int) -> bytes:
    words = np.frombuffer(message[:size].ljust(size, b"\0"), np.uint32)
    return np.asarray(multihost_utils.broadcast_one_to_all(words)).tobytes()
