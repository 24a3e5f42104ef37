"""Compiles ahead of each first call, so that compilation is shown and is timed apart."""

import concurrent.futures
import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax._src import compilation_cache

from tts_jax.loading import hardware
from tts_jax.ops.cpu import machines
from tts_jax.serving.executables import Executables
from tts_jax.system.progress import Progress
from tts_jax.system.stores import CheckedStore


def compiler_options() -> dict[str, Any]:
    if not hardware.on_cpu():
        return {}
    # Kernels do the heavy work, so LLVM need not try hard on the rest. XLA would leave half of each
    # AVX-512 register idle.
    level = 0 if jax.config.values["jax_disable_most_optimizations"] else 1
    return {"xla_backend_optimization_level": level, "xla_cpu_prefer_vector_width": 512}


class _JaxStore(CheckedStore):
    """With the one attribute that JAX's interface has beside `get` and `put`."""

    @property
    def _path(self) -> Path:
        return self.folder


def enable_persistent_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given one.

    Several processes keep none. Only the first writes, so on a later run it would skip a compilation
    in which the others wait for its share of the autotuning.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None or jax.process_count() > 1:
        return
    store = _JaxStore("programs")
    jax.config.update("jax_compilation_cache_dir", str(store.folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # XLA's own files beside it would be neither checked nor bounded.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # JAX's store writes in place and never replaces a damaged entry. It has no public way to give another.
    cache: Any = compilation_cache
    cache.reset_cache()
    cache._cache, cache._cache_initialized = store, True


class Call(NamedTuple):
    """A jitted function with its arguments. To compile it, their shapes are enough."""

    function: Any
    arguments: tuple[Any, ...]
    static: Mapping[str, Hashable] = {}

    @property
    def signature(self) -> Hashable:
        leaves, structure = jax.tree.flatten(self.arguments)
        return self.function, structure, *self.static.items(), *((x.shape, x.dtype) for x in leaves)


class Programs:
    """The executables of one engine, by function and by the shapes of its arguments.

    On a mesh, `place` gives the shardings of any results, so that one program's suit the next.
    `stored` keeps them for later processes.
    """

    def __init__(
        self, progress: Progress, place: Callable[[Any], Any] | None = None, stored: Executables | None = None
    ) -> None:
        self.progress, self._place, self._stored = progress, place, stored
        self.compile_seconds = 0.0
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}

    def run(self, call: Call) -> Any:
        if (signature := call.signature) not in self._compiled:
            with self.preparing() as prepare:
                prepare(call)
        return self._compiled[signature](*call.arguments)

    @contextlib.contextmanager
    def preparing(self) -> Iterator[Callable[[Call], Any]]:
        """Yields a function that starts to compile a call, and returns the shapes of its results.

        Other threads compile while this one traces the next call. The block ends when all are done.
        """
        started: dict[Hashable, tuple[Any, concurrent.futures.Future[jax.stages.Compiled]]] = {}
        # An accelerator's compiler times its kernels, which another would disturb.
        threads = concurrent.futures.ThreadPoolExecutor(machines.usable_cores() if hardware.on_cpu() else 1)

        def prepare(call: Call) -> Any:
            if (signature := call.signature) in self._compiled:
                return self._compiled[signature].out_info
            if signature not in started:
                if not started:
                    stack.enter_context(self.off_the_clock())
                    stack.enter_context(self.progress("Compiling for this machine"))
                results, finish = (self._stored and self._stored.load(signature)) or self._begin(call)
                started[signature] = results, threads.submit(finish)
            return started[signature][0]

        with contextlib.ExitStack() as stack:
            stack.callback(threads.shutdown, wait=False, cancel_futures=True)
            yield prepare
            self._compiled |= {signature: program.result() for signature, (_, program) in started.items()}

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Counts work that is done once as compilation."""
        start, before = time.perf_counter(), self.compile_seconds
        yield
        self.compile_seconds = before + time.perf_counter() - start

    def clock(self) -> float:
        """Seconds on a clock that stands still during compilation."""
        return time.perf_counter() - self.compile_seconds

    def _begin(self, call: Call) -> tuple[Any, Callable[[], jax.stages.Compiled]]:
        """Does the part of compiling that is Python. Returns the shapes of the results, and the rest."""
        (lowered, results), signature = self._lower(call), call.signature

        def finish() -> jax.stages.Compiled:
            program = lowered.compile(compiler_options())
            if self._stored:
                self._stored.save(signature, results, program)
            return program

        return results, finish

    def _lower(self, call: Call) -> tuple[jax.stages.Lowered, Any]:
        function, arguments, static = call
        traced = function.trace(*arguments, **static)
        if self._place is None:
            return traced.lower(), traced.out_info
        whole, places = self._place(jax.ShapeDtypeStruct((), bool)), self._place(traced.out_info)
        donated = [any(x.donated for x in jax.tree.leaves(each)) for each in traced.args_info[0]]
        placed = jax.jit(
            functools.partial(function, **static),
            in_shardings=jax.tree.map(lambda x: getattr(x, "sharding", whole), arguments),
            out_shardings=places,
            donate_argnums=[place for place, lost in enumerate(donated) if lost],
        )
        results = jax.tree.map(lambda x, place: x.update(sharding=place), traced.out_info, places)
        return placed.lower(*arguments), results
