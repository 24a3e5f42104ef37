"""`tts-jax bench`."""

from collections.abc import Mapping
from typing import Any

import rich.console
import rich.table

from tts_jax.bench import grid
from tts_jax.cli.run_file import over_run_file
from tts_jax.cli.terminal import Terminal, inert


def run(flags: Mapping[str, Any]) -> None:
    options, arms = grid.expand(over_run_file(flags, grid.KEYS))

    from tts_jax.bench import figures, report
    from tts_jax.bench.measure import Benchmark

    terminal = Terminal()
    benchmark = Benchmark(options, arms, terminal.progress)
    with terminal.counter(len(benchmark.remaining()), "runs", prints=False) as count:
        for arm in benchmark.run():
            count(inert(arm))
    rows = figures.summarise(arms, benchmark.measurements)
    report.write(benchmark, rows, options.output)

    table = rich.table.Table(*report.cells(rows[0]), box=None)
    for row in rows:
        table.add_row(*map(inert, report.cells(row).values()))
    console = rich.console.Console(markup=False, emoji=False)
    console.width = console.width if console.is_terminal else 250
    console.print(table)
    terminal.note(f"Wrote {options.output / 'report.html'}")
