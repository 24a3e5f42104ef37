"""Several processes that run one command. Process 0 leads: it reads, decides, prints and writes."""

import pickle
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from tts_jax.errors import Error

_Value = TypeVar("_Value")

_FIRST_MESSAGE, _HEADER = 1024, 8


def leads() -> bool:
    return jax.process_index() == 0


def agreed(value: _Value) -> _Value:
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


def from_leader(produce: Callable[[], _Value]) -> _Value:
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


def _broadcast(message: bytes, size: int) -> bytes:
    words = np.frombuffer(message[:size].ljust(size, b"\0"), np.uint32)
    return np.asarray(multihost_utils.broadcast_one_to_all(words)).tobytes()
