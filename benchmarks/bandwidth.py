"""How fast the default device reads its memory."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from tts_jax.bench.timing import timed
from tts_jax.loading import hardware

_BYTES = 2**31
_WIDTH = 4096
_PASSES = 3

# NumPy runs both in wide vectors, without the GIL. Some CPUs are faster on one stream, and some on two.
_READERS: tuple[Callable[[np.ndarray], object], ...] = (
    lambda part: part.view(np.int32).max(),
    lambda part: np.vecdot(*part),
)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Bandwidth:
    """Holds an array that is far larger than any cache. A CPU reads it on every core at once."""

    def __init__(self) -> None:
        count = cores() if hardware.on_cpu() else 1
        shape = (count, 2, _BYTES // (8 * count * _WIDTH), _WIDTH)
        self._values = (np if hardware.on_cpu() else jnp).ones(shape, np.float32)
        self.measure()

    def measure(self) -> float:
        """Bytes a second, by the fastest way to read. Each is averaged over a few passes, as decoding is."""
        if not hardware.on_cpu():
            return self._speed(lambda: _sum(self._values))
        with ThreadPoolExecutor(len(self._values)) as pool:

            def on_every_core(read: Callable[[np.ndarray], object]) -> float:
                return self._speed(lambda: [*pool.map(read, self._values)])

            return max(map(on_every_core, _READERS))

    def _speed(self, read: Callable[[], object]) -> float:
        return _PASSES * self._values.nbytes / timed(lambda: [read() for _ in range(_PASSES)])[1]


_sum = jax.jit(lambda values: values.sum(-1))
