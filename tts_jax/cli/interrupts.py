"""Lets Ctrl-C stop an answer, and nothing else."""

import contextlib
import signal
from collections.abc import Iterator

from tts_jax.system import hosts


class Interrupts:
    """Hosts must stop at the same step, so with several the leader's Ctrl-C waits for a `checkpoint`."""

    def __init__(self, has_several_hosts: bool) -> None:
        self._defers = has_several_hosts
        self._is_allowed = self._was_heard = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        before = signal.signal(signal.SIGINT, self._hear)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """`KeyboardInterrupt` is raised at most once, so a second press cannot cut the tidying short."""
        self._was_heard, self._is_allowed = False, True
        try:
            yield
        finally:
            self._is_allowed = False

    def checkpoint(self) -> None:
        if self._defers and hosts.announced(self._was_heard):
            raise KeyboardInterrupt

    def _hear(self, *_: object) -> None:
        self._was_heard = True
        if self._is_allowed and not self._defers:
            self._is_allowed = False
            raise KeyboardInterrupt
