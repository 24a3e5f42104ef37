"""`tts-jax bench` as a function."""

from typing import Any

from tts_jax.bench import figures, grid, report
from tts_jax.bench.measure import Benchmark
from tts_jax.system.progress import Progress, silent


def benchmark(*, progress: Progress = silent, **keys: Any) -> list[figures.Row]:
    """Times some arms beside plain decoding, writes the report, and returns its rows.

    `keys` are those of a run file. `drafter` and `verify` may be objects, as in `load`.
    """
    options, arms = grid.expand(keys)
    measured = Benchmark(options, arms, progress)
    for _ in measured.run():
        pass
    rows = figures.summarise(arms, measured.measurements, measured.phases)
    report.write(measured, rows, options.output)
    return rows
