"""Compiles ahead of each first call, so that compilation is shown and is timed apart."""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from tts_jax import hardware
from tts_jax.progress import Progress
from tts_jax.storage import cache_folder

_LARGEST_REHEARSAL = 2**29

# XLA otherwise leaves half of each AVX-512 register idle.
COMPILER_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}


def enable_persistent_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given one."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))


class Programs:
    """The executables of one engine, by function and by the shapes of its arguments.

    On a mesh, `place` gives the shardings of any results, so that one program's suit the next.
    """

    def __init__(self, progress: Progress, place: Callable[[Any], Any] | None = None) -> None:
        self.progress, self._place = progress, place
        self.compile_seconds = 0.0
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}

    def get(self, purpose: str, function: Any, *arguments: Any, **static: Hashable) -> jax.stages.Compiled:
        """The jitted `function`, compiled for arguments like these and for the `static` keywords."""
        leaves, structure = jax.tree.flatten(arguments)
        signature = (function, structure, *static.items(), *((x.shape, x.dtype) for x in leaves))
        if signature not in self._compiled:
            with self.off_the_clock(), self.progress(f"Compiling {purpose}"):
                self._compiled[signature] = self._compile(function, arguments, static)
        return self._compiled[signature]

    def run(self, purpose: str, function: Any, *arguments: Any, **static: Hashable) -> Any:
        return self.get(purpose, function, *arguments, **static)(*arguments)

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Counts work that is done once as compilation."""
        start, before = time.perf_counter(), self.compile_seconds
        yield
        self.compile_seconds = before + time.perf_counter() - start

    def clock(self) -> float:
        """Seconds on a clock that stands still during compilation."""
        return time.perf_counter() - self.compile_seconds

    def _compile(
        self, function: Any, arguments: tuple[Any, ...], static: dict[str, Hashable]
    ) -> jax.stages.Compiled:
        traced = function.trace(*arguments, **static)
        if self._place is None:
            program = traced.lower().compile(COMPILER_OPTIONS)
            _rehearse(program, arguments)
            return program
        whole = self._place(jax.ShapeDtypeStruct((), bool))
        donated = [any(x.donated for x in jax.tree.leaves(each)) for each in traced.args_info[0]]
        placed = jax.jit(
            functools.partial(function, **static),
            in_shardings=jax.tree.map(lambda x: getattr(x, "sharding", whole), arguments),
            out_shardings=self._place(traced.out_info),
            donate_argnums=[place for place, lost in enumerate(donated) if lost],
        )
        return placed.lower(*arguments).compile(COMPILER_OPTIONS)


def _rehearse(program: jax.stages.Compiled, arguments: tuple[Any, ...]) -> None:
    """On a CPU, XLA builds its library kernels in a program's first run, which takes over a second."""
    leaves, structure = jax.tree.flatten(arguments)
    donated = [info.donated for info in jax.tree.leaves(program.args_info)]
    spent = sum(x.size * x.dtype.itemsize for x, lost in zip(leaves, donated, strict=True) if lost)
    if hardware.on_cpu() and 0 < spent <= _LARGEST_REHEARSAL:
        copies = [
            jax.device_put(x, may_alias=False) if lost else x for x, lost in zip(leaves, donated, strict=True)
        ]
        jax.block_until_ready(program(*jax.tree.unflatten(structure, copies)))
