"""Keeps a CPU's compiled programs under a key that takes no tracing to work out.

JAX's own cache finds a program only once it has been traced and lowered, which takes seconds.
"""

import functools
import os
import pickle
import re
from collections.abc import Callable
from typing import Any

import flax
import jax
import jaxlib
import optax
from jax.experimental import serialize_executable

from tts_jax.loading import hardware
from tts_jax.ops.cpu import library
from tts_jax.options import EngineOptions
from tts_jax.system.storage import digest, source_digest
from tts_jax.system.stores import CheckedStore


class Executables:
    """Those of one engine, whose `options` stand for what a signature's `repr` hides, such as closures.

    If JAX has a cache of its own, nothing is kept here: a program from there cannot be serialised again.
    """

    def __init__(self, options: EngineOptions) -> None:
        self._options = options.model_dump(exclude={"model", "drafter", "batch_size", "adapt", "adapter"})
        # A new version replaces the files of the old one.
        software = source_digest(), *(each.__version__ for each in (jax, jaxlib, flax, optax))
        self._store = CheckedStore("executables", software)

    def load(self, signature: object) -> tuple[Any, Callable[[], jax.stages.Compiled]] | None:
        """The shapes of a program's results, and a function that loads it. None if it is stale or damaged."""
        if (stored := self._store.get(self._key(signature))) is None:
            return None
        results, serialised = pickle.loads(stored)
        return results, functools.partial(_deserialise, serialised)

    def save(self, signature: object, results: Any, program: jax.stages.Compiled) -> None:
        settings = jax.config.values
        if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
            return
        serialised = serialize_executable.serialize(program)
        self._store.put(self._key(signature), pickle.dumps((results, serialised)))

    def _key(self, signature: object) -> str:
        without_addresses = re.sub(r" at 0x\w+", "", repr(signature))
        settings = sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS")
        return digest((without_addresses, self._options, settings, hardware.description()))


def _deserialise(serialised: tuple[bytes, Any, Any]) -> jax.stages.Compiled:
    library.load()
    return serialize_executable.deserialize_and_load(*serialised, execution_devices=jax.local_devices()[:1])
