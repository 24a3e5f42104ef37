"""A benchmark's figures as a table, JSON, CSV and one page. Names and answers stay text in each."""

import base64
import csv
import importlib.metadata
import io
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jinja2
import matplotlib
from matplotlib.figure import Figure

from tts_jax import hardware
from tts_jax.bench import figures
from tts_jax.bench.figures import Row
from tts_jax.bench.measure import FORMAT_VERSION, Benchmark, Measurement
from tts_jax.storage import replacing
from tts_jax.text.stream import TextStream

_STRETCHES = 8
_PAGE = jinja2.Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True)


def cells(row: Row) -> dict[str, str]:
    slower = " slower" if row.speed_up.value < 1 else ""
    return {
        "Arm": row.arm,
        "Prompts": row.prompts,
        "Tokens/s": f"{row.tokens_per_second.value:.1f}",
        "Over plain": f"{row.speed_up:.2f}{slower}",
        "Acceptance length": f"{row.acceptance_length:.2f}",
        "Over first drafted": f"{row.gain:.2f}" if row.gain else "",
        "By quarter": " ".join(f"{each:.2f}" for each in row.by_quarter if each),
        "Repeated 8-grams": f"{row.repeated:.0%}",
    }


def write(benchmark: Benchmark, rows: Sequence[Row], folder: Path) -> None:
    machine = {
        **{name: importlib.metadata.version(name) for name in ("tts-jax", "jax", "jaxlib")},
        "device": hardware.name(),
        "devices": jax.device_count(),
        "host_cores": os.cpu_count(),
    }
    arms = {
        arm.name: benchmark.engines[arm.name].pair.description
        | arm.engine.model_dump(mode="json", exclude_defaults=True)
        | arm.generation.model_dump(mode="json", exclude_defaults=True)
        for arm in benchmark.arms
    }
    results = {
        "format_version": FORMAT_VERSION,
        "machine": machine,
        "arms": arms,
        "rows": [x.flat() for x in rows],
    }
    drafted = [arm.name for arm in benchmark.arms if arm.name != arm.baseline]
    with matplotlib.rc_context({"text.parse_math": False}):
        plots = {
            "acceptance.svg": _by_position(drafted, benchmark.measurements),
            "speed.svg": _speed_ups(rows),
        }
    sample = next(each for each in benchmark.measurements if each.arm == drafted[-1])
    page = _PAGE.render(
        machine=machine,
        rows=[cells(row) for row in rows],
        plots=[base64.b64encode(plot).decode() for plot in plots.values()],
        sample_arm=sample.arm,
        sample=_coloured(sample, TextStream(benchmark.engines[sample.arm].tokenizer.backend, ())),
    )
    texts = {"results.json": json.dumps(results, indent=1), "results.csv": _csv(rows), "report.html": page}
    for name, data in (plots | {name: text.encode() for name, text in texts.items()}).items():
        with replacing(folder / name) as file:
            file.write(data)


def _csv(rows: Sequence[Row]) -> str:
    def inert(cell: Any) -> Any:
        """A spreadsheet would run these as formulas."""
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    text = io.StringIO()
    csv.writer(text).writerows([rows[0].flat(), *(map(inert, row.flat().values()) for row in rows)])
    return text.getvalue()


def _coloured(answer: Measurement, stream: TextStream) -> list[tuple[str, bool]]:
    """Each token's text, and whether it was drafted. The last of a round is the target's own."""
    own = set(itertools.accumulate(answer.round_sizes))
    return [(stream.push(token), place not in own) for place, token in enumerate(answer.token_ids, start=1)]


def _by_position(arms: Sequence[str], measurements: Sequence[Measurement]) -> bytes:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Position in the answer", ylabel="Acceptance length")
    width = -(-max(len(each.token_ids) for each in measurements) // _STRETCHES)
    for arm in arms:
        lengths = figures.by_position([x for x in measurements if x.arm == arm], width, _STRETCHES)
        points = [(width * (place + 0.5), length) for place, length in enumerate(lengths) if length]
        axes.plot(*zip(*points, strict=True), marker=".")
    figure.legend(axes.lines, arms, loc="outside right upper", frameon=False)
    return _svg(figure)


def _speed_ups(rows: Sequence[Row]) -> bytes:
    figure = Figure(figsize=(8, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xlabel="Speed over plain decoding", yinverted=True)
    for place, row in enumerate(rows):
        axes.barh(place, row.speed_up.value, color="tab:red" if row.speed_up.value < 1 else "tab:blue")
        axes.plot(row.speed_up[1:], (place, place), color="black")
    axes.set_yticks(range(len(rows)), [f"{row.arm} ({row.prompts})" for row in rows])
    axes.axvline(1, color="grey", linewidth=1)
    return _svg(figure)


def _svg(figure: Figure) -> bytes:
    figure.savefig(data := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return data.getvalue()
