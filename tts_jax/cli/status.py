"""Shows slow work: as one line that comes and goes in a terminal, and as a few lines in a log."""

import contextlib
import dataclasses
import datetime
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress
import rich.table

from tts_jax.system.progress import START_UP, Advance
from tts_jax.text.controls import inert

_SECONDS_BETWEEN_LINES = 30
_STARTING = "Loading and compiling, which takes longest the first time"


@dataclasses.dataclass
class Count:
    """How far a job has come. It works on as many as `at_once` of its `total` together."""

    total: int
    noun: str
    at_once: int = 1
    done: int = 0

    def line(self, remark: str, seconds: float) -> str:
        parts = [f"{self.done}/{self.total} {self.noun}", remark]
        # The first to end are those of a whole batch, so they say little of the time for each.
        if min(self.at_once, self.total / 2) <= self.done < self.total:
            left = round(seconds * (self.total - self.done) / self.done)
            parts.append(f"about {datetime.timedelta(seconds=left)} left")
        return ", ".join(parts)


class Status:
    """`note` writes a line of the log. Nothing is drawn unless it `may_draw`."""

    def __init__(self, note: Callable[[str], None], may_draw: Callable[[], bool]) -> None:
        self._note, self._may_draw = note, may_draw
        self._console = rich.console.Console(stderr=True)
        self._bars: rich.progress.Progress | None = None
        self._logged: set[str] = set()
        self._start_up_seconds = 0.0

    @contextlib.contextmanager
    def task(self, description: str) -> Iterator[Advance]:
        """A `Progress`."""
        started, before = time.monotonic(), self._start_up_seconds
        is_start_up = description.startswith(START_UP)
        if not self._console.is_interactive:
            if (line := _STARTING if is_start_up else description) not in self._logged:
                self._logged.add(line)
                self._note(line)
            yield lambda fraction: None
        else:
            with self._bar(description) as update:
                yield lambda fraction: update(total=1, advance=fraction)
        if is_start_up:
            self._start_up_seconds = before + time.monotonic() - started

    @contextlib.contextmanager
    def counter(self, count: Count, draws: bool = True) -> Iterator[Callable[[str], None]]:
        """Yields a function that counts one more, with a remark. Without a bar it logs now and then."""
        draws = draws and self._console.is_interactive
        started, shown = time.monotonic() - self._start_up_seconds, time.monotonic()

        def add_one(remark: str) -> None:
            nonlocal started, shown
            count.done, now = count.done + 1, time.monotonic()
            # Any compiling after the first is part of the job's pace.
            started += self._start_up_seconds if count.done == 1 else 0
            line = count.line(remark, now - started)
            if update:
                update(description=inert(line), total=count.total, completed=count.done)
            elif count.done == 1 or now - shown > _SECONDS_BETWEEN_LINES:
                self._note(line)
                shown = now

        with self._bar(f"0/{count.total} {count.noun}") if draws else contextlib.nullcontext() as update:
            yield add_one

    @contextlib.contextmanager
    def _bar(self, description: str) -> Iterator[Callable[..., None]]:
        """It takes the place of any other for as long as it lasts."""
        if not self._may_draw():
            yield lambda **changes: None
            return
        with contextlib.ExitStack() as stack:
            if self._bars is None:
                columns = (
                    rich.progress.TextColumn("{task.description}", markup=False),
                    rich.progress.BarColumn(),
                    rich.progress.TimeElapsedColumn(rich.table.Column(no_wrap=True)),
                )
                bars = rich.progress.Progress(
                    *columns, console=self._console, transient=True, redirect_stdout=False
                )
                self._bars = stack.enter_context(bars)
                stack.callback(setattr, self, "_bars", None)
            bars = self._bars
            for outer in bars.task_ids[-1:]:
                bars.update(outer, visible=False)
                stack.callback(bars.update, outer, visible=True)
            task = bars.add_task(inert(description), total=None)
            stack.callback(bars.remove_task, task)
            yield lambda **changes: bars.update(task, **changes)
