"""Compiles ahead of each first call, so that compilation is shown and is timed apart."""

import concurrent.futures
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
        if (signature := _signature(function, arguments, static)) not in self._compiled:
            with self.off_the_clock(), self.progress(f"Compiling {purpose}"):
                self._compiled[signature] = self._lower(function, arguments, static)()
        return self._compiled[signature]

    @contextlib.contextmanager
    def meanwhile(self, purpose: str, function: Any, *arguments: Any, **static: Hashable) -> Iterator[None]:
        """On a CPU, does the work of `get` on another thread, and waits for it at the end of the block."""
        # An accelerator's compiler times its kernels, which the block would disturb.
        if (signature := _signature(function, arguments, static)) in self._compiled or not hardware.on_cpu():
            yield
            return
        with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
            with self.off_the_clock():
                program = other_thread.submit(self._lower(function, arguments, static))
            yield
            with self.off_the_clock(), self.progress(f"Compiling {purpose}"):
                self._compiled[signature] = program.result()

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

    def _lower(
        self, function: Any, arguments: tuple[Any, ...], static: dict[str, Hashable]
    ) -> Callable[[], jax.stages.Compiled]:
        """Does the part that is Python, and returns the part that needs neither the GIL nor `arguments`."""
        traced = function.trace(*arguments, **static)
        if self._place is None:
            return functools.partial(_compile, traced.lower(), _for_rehearsal(traced, arguments))
        whole = self._place(jax.ShapeDtypeStruct((), bool))
        donated = [any(x.donated for x in jax.tree.leaves(each)) for each in traced.args_info[0]]
        placed = jax.jit(
            functools.partial(function, **static),
            in_shardings=jax.tree.map(lambda x: getattr(x, "sharding", whole), arguments),
            out_shardings=self._place(traced.out_info),
            donate_argnums=[place for place, lost in enumerate(donated) if lost],
        )
        return functools.partial(_compile, placed.lower(*arguments))


def _signature(function: Any, arguments: tuple[Any, ...], static: dict[str, Hashable]) -> Hashable:
    leaves, structure = jax.tree.flatten(arguments)
    return function, structure, *static.items(), *((x.shape, x.dtype) for x in leaves)


def _compile(lowered: jax.stages.Lowered, rehearsal: tuple[Any, ...] | None = None) -> jax.stages.Compiled:
    program = lowered.compile(COMPILER_OPTIONS)
    if rehearsal:
        jax.block_until_ready(program(*rehearsal))
    return program


def _for_rehearsal(traced: jax.stages.Traced, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Arguments to spare. On a CPU, XLA builds library kernels in a first run, which takes over a second."""
    leaves, structure = jax.tree.flatten(arguments)
    donated = [info.donated for info in jax.tree.leaves(traced.args_info)]
    spent = sum(x.size * x.dtype.itemsize for x, lost in zip(leaves, donated, strict=True) if lost)
    if not (hardware.on_cpu() and 0 < spent <= _LARGEST_REHEARSAL):
        return None
    copies = (
        jax.device_put(x, may_alias=False) if lost else x for x, lost in zip(leaves, donated, strict=True)
    )
    return jax.tree.unflatten(structure, copies)
