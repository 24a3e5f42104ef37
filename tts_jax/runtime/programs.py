"""Compiles ahead of each first call, so that compilation is shown and is timed apart."""

import contextlib
import time
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import jax
import platformdirs

from tts_jax import hardware
from tts_jax.progress import Progress

_LARGEST_REHEARSAL = 2**29


def cache_folder() -> Path:
    return platformdirs.user_cache_path("tts-jax")


def enable_persistent_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given one."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))


def bytes_of(arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


class Programs:
    """The executables of one engine, by function and by the shapes of its arguments."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.compile_seconds = 0.0
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}

    def get(self, purpose: str, function: Any, *arguments: Any, **static: Hashable) -> jax.stages.Compiled:
        """The jitted `function`, compiled for arguments like these and for the `static` keywords."""
        leaves, structure = jax.tree.flatten(arguments)
        signature = (function, structure, *static.items(), *((x.shape, x.dtype) for x in leaves))
        if signature not in self._compiled:
            with self.off_the_clock(), self.progress(f"Compiling {purpose}"):
                self._compiled[signature] = function.lower(*arguments, **static).compile()
                _rehearse(self._compiled[signature], arguments)
        return self._compiled[signature]

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Counts work that is done once as compilation."""
        start, before = time.perf_counter(), self.compile_seconds
        yield
        self.compile_seconds = before + time.perf_counter() - start

    def clock(self) -> float:
        """Seconds on a clock that stands still during compilation."""
        return time.perf_counter() - self.compile_seconds


def _rehearse(program: jax.stages.Compiled, arguments: tuple[Any, ...]) -> None:
    """On a CPU, XLA builds its library kernels in a program's first run, which takes over a second."""
    leaves, structure = jax.tree.flatten(arguments)
    donated = [info.donated for info in jax.tree.leaves(program.args_info)]
    spent = bytes_of([x for x, lost in zip(leaves, donated, strict=True) if lost])
    if hardware.on_cpu() and 0 < spent <= _LARGEST_REHEARSAL:
        copies = [
            jax.device_put(x, may_alias=False) if lost else x for x, lost in zip(leaves, donated, strict=True)
        ]
        jax.block_until_ready(program(*jax.tree.unflatten(structure, copies)))
