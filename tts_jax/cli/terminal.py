"""What the user sees: text on standard output, and all else on standard error."""

import contextlib
import io
import logging
import os
import stat
import sys
from collections.abc import Iterator

import typer

from tts_jax.cli.status import Status
from tts_jax.errors import Error, NumericalError
from tts_jax.text.controls import inert

_DIM, _NORMAL = "\x1b[2m", "\x1b[22m"


class _Notes(logging.Handler):
    """The lines of standard error. While an answer is being written, they are `held` until its end."""

    held: list[str] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


_notes = _Notes()


def note(message: str) -> None:
    if _notes.held is None:
        print(inert(message), file=sys.stderr, flush=True)
    else:
        _notes.held.append(message)


def _release_notes() -> None:
    held, _notes.held = _notes.held, None
    for message in held or ():
        note(message)


@contextlib.contextmanager
def _logging_as_notes() -> Iterator[None]:
    """Orbax gives the root logger a handler, which would print each note again."""
    log = logging.getLogger("tts_jax")
    before = log.handlers, log.propagate, log.level
    log.handlers, log.propagate = [_notes], False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.handlers, log.propagate, level = before
        log.setLevel(level)


def quieten_libraries() -> None:
    # transformers would warn that PyTorch is missing, and only its tokenizers are used.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Arrow's own allocator reserves a gibibyte of addresses, which counts against `ulimit -v`.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")

    # When Orbax fails on a damaged adapter, each read that it left running prints a traceback.
    def report(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Ends the command with a message in place of a traceback: status 2 if the user can mend it."""
    try:
        with _logging_as_notes():
            yield
    except BrokenPipeError:
        raise
    except MemoryError:
        note("error: the host ran out of memory; use a smaller input or model, or allow more memory")
        raise typer.Exit(2) from None
    except (Error, OSError) as error:
        note(f"error: {error}")
        raise typer.Exit(1 if isinstance(error, NumericalError) else 2) from None


class Terminal:
    """Keeps all else out of the middle of an answer.

    A `silent` one, for a process that does not lead, shows nothing.

    Attributes:
        shows_text: Whether standard output is a terminal.
        writes_to_file: Whether it is a plain file, so that no other program can be showing it.
    """

    def __init__(self, silent: bool = False) -> None:
        self._silent, self.shows_text, self.writes_to_file = silent, sys.stdout.isatty(), False
        with contextlib.suppress(OSError):
            self.writes_to_file = stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
        self.status = Status(self.note, lambda: not silent and (_notes.held is None or self.writes_to_file))
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")

    def note(self, message: str) -> None:
        if not self._silent:
            note(message)

    def write(self, text: str, dim: bool = False) -> None:
        """Adds to the answer, which lasts until `end`."""
        if text and not self._silent:
            _notes.held = _notes.held or []
            shown = inert(text) if self.shows_text else text
            print(_DIM + shown + _NORMAL if dim else shown, end="", flush=True)

    def end(self, text: str = "") -> None:
        """Ends the answer with `text` and a line break."""
        try:
            self.write(text + "\n")
        finally:
            _release_notes()

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Ends an answer that is cut short, so that the next line starts afresh."""
        try:
            yield
        finally:
            if _notes.held is not None:
                with contextlib.suppress(OSError):
                    self.end()
