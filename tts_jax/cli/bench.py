"""`tts-jax bench`."""

from collections.abc import Mapping
from typing import Any

import rich.console
import rich.table

from tts_jax.bench import grid
from tts_jax.cli.run_file import over_run_file
from tts_jax.cli.status import Count
from tts_jax.cli.terminal import Terminal
from tts_jax.text.controls import inert

_COLUMNS = ("Arm", "Prompts", "Tokens/s", "Over plain", "Acceptance length", "Repeated 8-grams")


def run(flags: Mapping[str, Any]) -> None:
    options, arms = grid.expand(over_run_file(flags, grid.KEYS, alternatives=("prompts", "dataset")))

    from tts_jax.bench import figures, report
    from tts_jax.bench.measure import Benchmark

    terminal = Terminal()
    benchmark = Benchmark(options, arms, terminal.status.task)
    with terminal.status.counter(Count(len(benchmark.remaining()), "runs")) as count:
        for arm in benchmark.run():
            count(arm)
    rows = figures.summarise(arms, benchmark.measurements, benchmark.phases)
    report.write(benchmark, rows, options.output)

    table = rich.table.Table(*_COLUMNS, box=None)
    for cells in map(report.cells, rows):
        table.add_row(*(inert(cells[name]) for name in _COLUMNS))
    console = rich.console.Console(markup=False, emoji=False)
    console.width = console.width if console.is_terminal else 250
    console.print(table)
    terminal.note(f"Wrote {options.output / 'report.html'}")
