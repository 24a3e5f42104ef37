"""What the user sees: text on standard output, and all else on standard error."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator

import rich.console
import rich.progress
import typer

from tts_jax.errors import Error, NumericalError
from tts_jax.progress import Advance

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# Makes sure that there is a line below, saves the cursor and moves there; and undoes that.
_OPEN_LINE_BELOW, _CLOSE_LINE_BELOW = "\x1bD\x1bM\x1b7\x1bE", "\x1b8\x1b[J"


def inert(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text.replace("\r\n", "\n"))


def note(message: str) -> None:
    print(inert(message), file=sys.stderr, flush=True)


def quieten_libraries() -> None:
    # transformers would warn that PyTorch is missing, and only its tokenizers are used.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    # When Orbax fails on a damaged adapter, each read that it left running prints a traceback.
    def report(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Ends the command with a message in place of a traceback: status 2 if the user can mend it."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (Error, OSError) as error:
        note(f"error: {error}")
        raise typer.Exit(1 if isinstance(error, NumericalError) else 2) from None


class Terminal:
    """Keeps progress from overwriting a line of text that is still being streamed."""

    def __init__(self) -> None:
        self._console = rich.console.Console(stderr=True)
        self._mid_line = False
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")

    def write(self, text: str) -> None:
        visible = sys.stdout.isatty()
        print(inert(text) if visible else text, end="", flush=True)
        self._mid_line = visible and not text.endswith("\n")

    @contextlib.contextmanager
    def progress(self, description: str) -> Iterator[Advance]:
        if not self._console.is_terminal:
            note(description)
            yield lambda fraction: None
        elif self._mid_line:
            print(_OPEN_LINE_BELOW + inert(description), end="", file=sys.stderr, flush=True)
            yield lambda fraction: None
            print(_CLOSE_LINE_BELOW, end="", file=sys.stderr, flush=True)
        else:
            columns = (
                rich.progress.TextColumn("{task.description}", markup=False),
                rich.progress.BarColumn(),
                rich.progress.TimeElapsedColumn(),
            )
            with rich.progress.Progress(*columns, console=self._console, transient=True) as bars:
                task = bars.add_task(inert(description), total=None)
                yield lambda fraction: bars.update(task, total=1, advance=fraction)
