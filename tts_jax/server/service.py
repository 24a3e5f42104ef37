"""The one thread that steps the scheduler, and its exchange with the event loop."""

import asyncio
import contextlib
import itertools
import queue
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

from tts_jax.server import failures
from tts_jax.serving.request import Request
from tts_jax.serving.scheduler import Scheduler
from tts_jax.serving.submission import Event, Submission
from tts_jax.system import hosts

# An idle loop wakes now and then, since Python handles a signal only while its main thread is awake.
_SECONDS_OF_SLEEP = 1


class _Submit(NamedTuple):
    ticket: int
    requests: Sequence[Request]
    salt: str | None


class _Cancel(NamedTuple):
    ticket: int


class _Stop(NamedTuple):
    pass


_Command = _Submit | _Cancel | _Stop


class _Update(NamedTuple):
    """What one step did for a call."""

    events: list[Event]
    done: bool
    failure: Exception | None


class Service:
    """`run` steps the scheduler, and `submitted` is for the coroutines of one event loop.

    Every host calls `run`. The leader announces its commands, so all make the same calls in the same order.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._inbox: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._calls: dict[int, Submission] = {}
        # The lock keeps a submission from landing behind the command to stop.
        self._lock, self.stopping = threading.Lock(), False
        # These belong to the event loop.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tickets = itertools.count()
        self._outboxes: dict[int, asyncio.Queue[_Update]] = {}

    def run(self) -> None:
        """Returns after `stop`, once every request that came before it has been answered."""
        stopped = False
        while self._calls or not stopped:
            for command in hosts.announced(self._commands() if hosts.leads() else []):
                match command:
                    case _Submit(ticket, requests, salt):
                        self._calls[ticket] = self._scheduler.submit(requests, salt=salt)
                    case _Cancel(ticket) if ticket in self._calls:
                        self._scheduler.cancel(self._calls.pop(ticket))
                    case _Stop():
                        stopped = True
            if self._scheduler.busy:
                self._scheduler.step()
            self._forward()
        while self._scheduler.busy:  # The rows of the last calls to be cancelled.
            self._scheduler.step()

    def stop(self) -> None:
        """Refuses further requests. A signal's handler may call it."""
        with self._lock:
            self.stopping = True
            self._inbox.put(_Stop())

    @contextlib.contextmanager
    def submitted(
        self, requests: Sequence[Request], salt: str | None
    ) -> Iterator[AsyncIterator[list[Event]]]:
        """Yields the events, as many at a time as have come. Leaving the block cancels what is left."""
        self._loop, ticket = asyncio.get_running_loop(), next(self._tickets)
        with self._lock:
            self.require_running()
            self._inbox.put(_Submit(ticket, requests, salt))
        outbox = self._outboxes[ticket] = asyncio.Queue()
        try:
            yield _events(outbox)
        finally:
            del self._outboxes[ticket]
            self._inbox.put(_Cancel(ticket))

    def require_running(self) -> None:
        if self.stopping:
            raise failures.try_later(503, "the server is shutting down")

    def _commands(self) -> list[_Command]:
        """All that have come. With nothing to step for, it waits for one."""
        commands = []
        with contextlib.suppress(queue.Empty):
            commands.append(self._inbox.get(block=not self._scheduler.busy, timeout=_SECONDS_OF_SLEEP))
            while True:
                commands.append(self._inbox.get_nowait())
        return commands

    def _forward(self) -> None:
        """Wakes the event loop once for a whole step, and waits for no client."""
        updates = {}
        for ticket, call in list(self._calls.items()):
            if call.events or call.done:
                updates[ticket] = _Update(list(call.events), call.done, call.failure)
                call.events.clear()
            if call.done:
                del self._calls[ticket]
        if updates and self._loop:
            self._loop.call_soon_threadsafe(self._deliver, updates)

    def _deliver(self, updates: dict[int, _Update]) -> None:
        for ticket, update in updates.items():
            if ticket in self._outboxes:
                self._outboxes[ticket].put_nowait(update)


async def _events(outbox: asyncio.Queue[_Update]) -> AsyncIterator[list[Event]]:
    while True:
        updates = [await outbox.get()]
        updates += [outbox.get_nowait() for _ in range(outbox.qsize())]
        events = [event for update in updates for event in update.events]
        if failure := updates[-1].failure:
            raise failures.EngineError from failure
        for event in events:
            if event.result:
                event.result.or_raise()
        yield events
        if updates[-1].done:
            return
