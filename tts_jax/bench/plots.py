"""The report's plots, as SVG."""

import collections
import io
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from tts_jax.bench import figures
from tts_jax.bench.figures import Row
from tts_jax.bench.grid import Arm
from tts_jax.bench.measure import Measurement
from tts_jax.bench.phases import Phases

_STRETCHES = 8
_SWEPT = {"drafts": "K, drafts", "draft_length": "L, tokens in a draft", "stride": "S, rounds per update"}
_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": matplotlib.rcsetup.cycler(linestyle=["-", "--", ":"])
    * matplotlib.rcParams["axes.prop_cycle"],
    "svg.hashsalt": "tts-jax",
}

TITLES = {
    "acceptance": "Acceptance by position",
    "speed": "Speed",
    "phases": "Time by phase",
    **{key: f"The sweep of {label}" for key, label in _SWEPT.items()},
}


def draw(arms: Sequence[Arm], rows: Sequence[Row], measurements: Sequence[Measurement]) -> dict[str, bytes]:
    """By the keys of `TITLES`, over all sets of prompts together."""
    overall = {row.arm: row for row in rows}
    with matplotlib.rc_context(_STYLE):
        drawn = {
            "acceptance": _by_position([arm.name for arm in arms if arm.name != arm.baseline], measurements),
            "speed": _speed_ups(list(overall.values())),
        }
        if timed := {name: row.phases for name, row in overall.items() if row.phases}:
            drawn["phases"] = _phases(timed)
        for key, label in _SWEPT.items():
            if lines := list(_sweeps(arms, key)):
                drawn[key] = _sweep(label, lines, overall)
        return {name: _svg(figure) for name, figure in drawn.items()}


def _by_position(arms: Sequence[str], measurements: Sequence[Measurement]) -> Figure:
    figure = Figure(figsize=(9, max(4, 0.25 * len(arms))), layout="constrained")
    axes = figure.add_subplot(xlabel="Position in the answer", ylabel="Acceptance length")
    width = -(-max(len(each.token_ids) for each in measurements) // _STRETCHES)
    for arm in arms:
        lengths = figures.by_position([x for x in measurements if x.arm == arm], width, _STRETCHES)
        points = [(width * (place + 0.5), length) for place, length in enumerate(lengths) if length]
        axes.plot(*zip(*points, strict=True), marker=".")
    figure.legend(axes.lines, arms, loc="outside right upper", frameon=False)
    return figure


def _speed_ups(rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(9, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xlabel="Speed over plain decoding, with 95% intervals")
    axes.invert_yaxis()
    for place, row in enumerate(rows):
        axes.barh(place, row.speed_up.value, color="tab:red" if row.speed_up.value < 1 else "tab:blue")
        axes.plot(row.speed_up[1:], (place, place), color="black", linestyle="-")
    axes.set_yticks(range(len(rows)), [row.arm for row in rows])
    axes.axvline(1, color="grey", linewidth=1)
    return figure


def _phases(arms: dict[str, Phases]) -> Figure:
    figure = Figure(figsize=(9, 1.4 + 0.3 * len(arms)), layout="constrained")
    axes = figure.add_subplot(xlabel="Milliseconds per round")
    axes.invert_yaxis()
    for place, name in enumerate(Phases._fields):
        widths, starts = zip(*((1e3 * x[place], 1e3 * sum(x[:place])) for x in arms.values()), strict=True)
        axes.barh(list(arms), widths, left=starts, label=name)
    figure.legend(loc="outside upper center", ncols=len(Phases._fields), frameon=False)
    return figure


def _sweeps(arms: Sequence[Arm], key: str) -> Iterator[tuple[str, list[tuple[int, str]]]]:
    """The arms that differ in `key` alone: what they share of their names, and each one's value and name."""
    families = collections.defaultdict(list)
    for arm in arms:
        if value := getattr(arm.engine, key):
            rest = arm._replace(name="", engine=arm.engine.model_copy(update={key: None}))
            families[rest].append((value, arm.name))
    for points in families.values():
        if len(points) > 1:
            first, *others = (name.split(", ") for _, name in points)
            yield ", ".join(part for part in first if all(part in each for each in others)), sorted(points)


def _sweep(label: str, lines: Sequence[tuple[str, list[tuple[int, str]]]], rows: dict[str, Row]) -> Figure:
    figure = Figure(figsize=(9, 3.2 + 0.22 * len(lines)), layout="constrained")
    ticks = sorted({value for _, points in lines for value, _ in points})
    measures = {"acceptance_length": "Acceptance length", "speed_up": "Speed over plain decoding"}
    for axes, (field, title) in zip(figure.subplots(1, 2), measures.items(), strict=True):
        axes.set(xlabel=label, ylabel=title, xticks=ticks)
        for _, points in lines:
            values, middle, low, high = zip(
                *((x, *getattr(rows[arm], field)) for x, arm in points), strict=True
            )
            (line,) = axes.plot(values, middle, marker=".")
            axes.fill_between(values, low, high, color=line.get_color(), alpha=0.1, linewidth=0)
    figure.legend(axes.lines, [name for name, _ in lines], loc="outside upper left", frameon=False)
    return figure


def _svg(figure: Figure) -> bytes:
    figure.savefig(data := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return data.getvalue()
