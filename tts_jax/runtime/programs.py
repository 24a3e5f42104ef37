"""Compiles ahead of each first call, so that compilation is shown and is timed apart."""

import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
import platformdirs

from tts_jax.progress import Progress

Rehearsal = Callable[[jax.stages.Compiled], None]


def enable_persistent_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given one."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        folder = platformdirs.user_cache_path("tts-jax") / "programs"
        jax.config.update("jax_compilation_cache_dir", str(folder))


class Programs:
    """The executables of one engine, by function and by the shapes of its arguments."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.compile_seconds = 0.0
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}

    def get(
        self,
        purpose: str,
        function: Any,
        *arguments: Any,
        rehearse: Rehearsal | None = None,
        **static: Hashable,
    ) -> jax.stages.Compiled:
        """The jitted `function`, compiled for arguments like these and for the `static` keywords.

        XLA builds its library kernels during a program's first run, which takes over a second on a
        CPU. `rehearse` makes that run part of compilation.
        """
        leaves, structure = jax.tree.flatten(arguments)
        signature = (function, structure, *static.items(), *((x.shape, x.dtype) for x in leaves))
        if signature not in self._compiled:
            start = time.perf_counter()
            with self.progress(f"Compiling {purpose}"):
                self._compiled[signature] = function.lower(*arguments, **static).compile()
                if rehearse:
                    rehearse(self._compiled[signature])
            self.compile_seconds += time.perf_counter() - start
        return self._compiled[signature]

    def clock(self) -> float:
        """Seconds on a clock that stands still during compilation."""
        return time.perf_counter() - self.compile_seconds
