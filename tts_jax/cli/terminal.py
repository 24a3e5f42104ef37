"""What the user sees: text on standard output, and all else on standard error."""

import contextlib
import datetime
import functools
import io
import itertools
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress
import typer

from tts_jax.errors import Error, NumericalError
from tts_jax.system.progress import Advance
from tts_jax.text.controls import inert

_SECONDS_BETWEEN_LINES = 30

# Makes sure that there is a line below, saves the cursor and moves there; and undoes that.
_OPEN_LINE_BELOW, _CLOSE_LINE_BELOW = "\x1bD\x1bM\x1b7\x1bE", "\x1b8\x1b[J"


def note(message: str) -> None:
    print(inert(message), file=sys.stderr, flush=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextlib.contextmanager
def _logging_as_notes() -> Iterator[None]:
    """Orbax gives the root logger a handler, which would print each note again."""
    log = logging.getLogger("tts_jax")
    before = log.handlers, log.propagate, log.level
    log.handlers, log.propagate = [_Notes()], False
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
    """Keeps progress from overwriting a line of text that is still being streamed.

    A `silent` one, for a process that does not lead, shows nothing.
    """

    def __init__(self, silent: bool = False) -> None:
        self._console = rich.console.Console(stderr=True)
        self._silent, self._mid_line = silent, False
        self._bars: rich.progress.Progress | None = None
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")

    def note(self, message: str) -> None:
        if not self._silent:
            note(message)

    def write(self, text: str) -> None:
        if text and not self._silent:
            visible = sys.stdout.isatty()
            print(inert(text) if visible else text, end="", flush=True)
            self._mid_line = visible and not text.endswith("\n")

    @contextlib.contextmanager
    def progress(self, description: str) -> Iterator[Advance]:
        if self._silent or not self._console.is_terminal:
            self.note(description)
            yield lambda fraction: None
        elif self._mid_line:
            print(_OPEN_LINE_BELOW + inert(description), end="", file=sys.stderr, flush=True)
            yield lambda fraction: None
            print(_CLOSE_LINE_BELOW, end="", file=sys.stderr, flush=True)
        else:
            with self._bar(description) as update:
                yield lambda fraction: update(total=1, advance=fraction)

    @contextlib.contextmanager
    def counter(self, total: int, noun: str, prints: bool) -> Iterator[Callable[[str], None]]:
        """Yields a function that counts one more, with a remark. A log gets a line now and then."""
        started = shown = time.monotonic()
        done = itertools.count(1)
        hidden = self._silent or total == 1 or (prints and sys.stdout.isatty())
        with contextlib.ExitStack() as stack:
            draws = self._console.is_terminal and not hidden
            update = stack.enter_context(self._bar(f"0/{total} {noun}")) if draws else None

            def count(remark: str) -> None:
                nonlocal shown
                number, now = next(done), time.monotonic()
                left = datetime.timedelta(seconds=round((now - started) * (total - number) / number))
                line = f"{number}/{total} {noun}, {remark}, {left} left"
                if update:
                    update(description=line, total=total, completed=number)
                elif not hidden and (number == 1 or now - shown > _SECONDS_BETWEEN_LINES):
                    self.note(line)
                    shown = now

            yield count

    @contextlib.contextmanager
    def _bar(self, description: str) -> Iterator[Callable[..., None]]:
        with contextlib.ExitStack() as stack:
            if self._bars is None:
                columns = (
                    rich.progress.TextColumn("{task.description}", markup=False),
                    rich.progress.BarColumn(),
                    rich.progress.TimeElapsedColumn(),
                )
                bars = rich.progress.Progress(
                    *columns, console=self._console, transient=True, redirect_stdout=False
                )
                self._bars = stack.enter_context(bars)
                stack.callback(setattr, self, "_bars", None)
            task = self._bars.add_task(inert(description), total=None)
            stack.callback(self._bars.remove_task, task)
            yield functools.partial(self._bars.update, task)
