"""What the routes share."""

import asyncio
import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator

from tts_jax.api import Engine
from tts_jax.errors import InputError
from tts_jax.options import GenerationOptions
from tts_jax.server import failures
from tts_jax.server.metrics import Metrics
from tts_jax.server.service import Service

# Tokenising takes many times the size of its text in memory, so few texts are taken at once.
_THREADS = 4


class Backend:
    """A warm engine with its service. `defaults` hold for what a request leaves out."""

    def __init__(self, engine: Engine, service: Service, defaults: GenerationOptions, max_queue: int) -> None:
        self.engine, self.service, self.defaults = engine, service, defaults
        self.model = engine.options.model
        self.metrics = Metrics(engine.scheduler)
        self.spell = functools.cache(engine.tokenizer.spell)
        self._max_queue, self._queued = max_queue, 0
        self._threads = concurrent.futures.ThreadPoolExecutor(_THREADS)

    async def in_thread[*Arguments, Value](
        self, function: Callable[[*Arguments], Value], *arguments: *Arguments
    ) -> Value:
        """For tokenising, which would hold up the event loop."""
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Holds places in the queue, or refuses at once. Only the event loop calls it."""
        if count > self._max_queue:
            raise InputError(f"the request has {count} choices, and the queue's limit is {self._max_queue}")
        if self._queued + count > self._max_queue:
            raise failures.try_later(429, f"the queue is at its limit of {self._max_queue} answers")
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count
