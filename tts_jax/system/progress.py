"""How slow work announces itself."""

import contextlib
from collections.abc import Callable, Iterator

Advance = Callable[[float], None]

Progress = Callable[[str], contextlib.AbstractContextManager[Advance]]
"""Opens a task with a description, and yields a function that takes the fraction just done."""

START_UP = ("Loading", "Compiling")
"""How the descriptions of start-up's tasks begin."""


@contextlib.contextmanager
def silent(description: str) -> Iterator[Advance]:
    yield lambda fraction: None
