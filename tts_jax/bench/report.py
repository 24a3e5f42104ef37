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

import tts_jax
from tts_jax.bench import plots
from tts_jax.bench.figures import Row
from tts_jax.bench.measure import Benchmark, Measurement
from tts_jax.loading import hardware
from tts_jax.system.storage import replacing
from tts_jax.text.controls import inert
from tts_jax.text.stream import TextStream

FORMAT_VERSION = 1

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
        "Updates": str(row.updates),
        "Draft, target, rule, update (ms)": ", ".join(f"{1e3 * each:.1f}" for each in row.phases or ()),
    }


def machine() -> dict[str, Any]:
    return {
        "tts-jax": tts_jax.__version__,
        **{name: importlib.metadata.version(name) for name in ("jax", "jaxlib")},
        "device": hardware.name(),
        "devices": jax.device_count(),
        "host_cores": os.cpu_count(),
    }


def write(benchmark: Benchmark, rows: Sequence[Row], folder: Path) -> None:
    arms = {
        arm.name: benchmark.engines[arm.name].pair.description
        | arm.engine.model_dump(mode="json", exclude_defaults=True)
        | arm.generation.model_dump(mode="json", exclude_defaults=True)
        | {"handicap": arm.handicap}
        for arm in benchmark.arms
    }
    results = {
        "format_version": FORMAT_VERSION,
        "machine": machine(),
        "arms": arms,
        "rows": [x.flat() for x in rows],
    }
    # JSON escapes control characters. In the other files they are spelled out.
    rows = [row._replace(arm=inert(row.arm), prompts=inert(row.prompts)) for row in rows]
    drawn = plots.draw(
        [arm._replace(name=inert(arm.name), baseline=inert(arm.baseline)) for arm in benchmark.arms],
        rows,
        [each.model_copy(update={"arm": inert(each.arm)}) for each in benchmark.measurements],
    )
    drafted = next(arm.name for arm in benchmark.arms if arm.name != arm.baseline)
    sample = next(each for each in benchmark.measurements if each.arm == drafted)
    page = _PAGE.render(
        machine=machine(),
        rows=[cells(row) for row in rows],
        plots={plots.TITLES[name]: base64.b64encode(plot).decode() for name, plot in drawn.items()},
        sample_arm=inert(sample.arm),
        sample=_coloured(sample, TextStream(benchmark.engines[sample.arm].tokenizer.backend, ())),
    )
    texts = {"results.json": json.dumps(results, indent=1), "results.csv": _csv(rows), "report.html": page}
    for name, data in (
        {f"{name}.svg": plot for name, plot in drawn.items()}
        | {name: text.encode() for name, text in texts.items()}
    ).items():
        with replacing(folder / name) as file:
            file.write(data)


def _csv(rows: Sequence[Row]) -> str:
    def as_text(cell: Any) -> Any:
        """A spreadsheet would run these as formulas."""
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    text = io.StringIO()
    csv.writer(text).writerows([rows[0].flat(), *(map(as_text, row.flat().values()) for row in rows)])
    return text.getvalue()


def _coloured(answer: Measurement, stream: TextStream) -> list[tuple[str, bool]]:
    """Each token's text, and whether it was drafted. The last of a round is the target's own."""
    own = set(itertools.accumulate(answer.round_sizes))
    return [
        (inert(stream.push(token)), place not in own) for place, token in enumerate(answer.token_ids, start=1)
    ]
