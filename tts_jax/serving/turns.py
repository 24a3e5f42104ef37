"""Lets any number of threads drive one scheduler, and keeps Ctrl-C from cutting a step in two."""

import collections
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Turns:
    """A lock that is granted in order, so that a busy thread starves no other."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: collections.deque[object] = collections.deque()

    @contextlib.contextmanager
    def take(self, unless: Callable[[], object] = lambda: False) -> Iterator[bool]:
        """Yields whether it has the turn. It stops waiting once another's turn has made `unless` true."""
        ticket = object()
        try:
            with self._changed:
                self._line.append(ticket)
                self._changed.wait_for(lambda: unless() or self._line[0] is ticket)
                has_turn = self._line[0] is ticket and not unless()
            yield has_turn
        finally:
            with self._changed, contextlib.suppress(ValueError):
                self._changed.notify_all()
                self._line.remove(ticket)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts off a `KeyboardInterrupt` to the end of the block."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    heard = []
    signal.signal(signal.SIGINT, lambda *details: heard.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for details in heard[:1]:
            handler(*details)
