"""From measured answers to figures, with 95% intervals from resampling the prompts."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from tts_jax.bench.grid import Arm
from tts_jax.bench.measure import ALL, Measurement
from tts_jax.bench.phases import Phases

_RESAMPLES = 10_000
_GRAM = 8
QUARTERS = 4


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def reported(self) -> tuple[float, float | None, float | None]:
        """Resampling one prompt gives no spread, which is not certainty."""
        return self if self.low < self.high else (self.value, None, None)

    def __format__(self, spec: str) -> str:
        value, low, high = self.reported()
        return f"{value:{spec}}" + ("" if low is None else f" ({low:{spec}} to {high:{spec}})")


class Row(NamedTuple):
    """One arm on one set of prompts.

    Attributes:
        speed_up: Over its plain arm. Below 1, it is a slowdown.
        gain: Of acceptance length, over the first arm that drafts beside the same plain one.
        by_quarter: Acceptance length in each quarter of the longest answer's positions.
        repeated: The share of 8-grams that had occurred earlier in their answer.
        phases: Seconds per round, with the updates spread over the rounds.
    """

    arm: str
    prompts: str
    tokens: int
    updates: int
    tokens_per_second: Estimate
    speed_up: Estimate
    acceptance_length: Estimate
    gain: Estimate | None
    by_quarter: list[float | None]
    repeated: float
    phases: Phases | None

    def flat(self) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for name, cell in self._asdict().items():
            if name == "by_quarter":
                cells |= {f"acceptance_length_q{place}": each for place, each in enumerate(cell, start=1)}
            elif name == "phases":
                cells |= {
                    f"{phase}_seconds_per_round": cell and getattr(cell, phase) for phase in Phases._fields
                }
            elif isinstance(cell, Estimate) or name == "gain":
                figures = cell.reported() if cell else [None] * 3
                cells |= zip((name, f"{name}_low", f"{name}_high"), figures, strict=True)
            else:
                cells[name] = cell
        return cells


def summarise(
    arms: Sequence[Arm], measurements: Sequence[Measurement], phases: Mapping[str, Phases]
) -> list[Row]:
    """Several sets of prompts are followed by all of them together."""
    if len({each.prompts for each in measurements}) > 1:
        places = {
            key: place for place, key in enumerate(sorted({(x.prompts, x.place) for x in measurements}))
        }
        pooled = (
            x.model_copy(update={"prompts": ALL, "place": places[x.prompts, x.place]}) for x in measurements
        )
        measurements = [*measurements, *pooled]
    answers = collections.defaultdict(list)
    for each in measurements:
        answers[each.arm, each.prompts].append(each)
    rows = []
    for prompts in dict.fromkeys(each.prompts for each in measurements):
        longest = max(len(each.token_ids) for each in measurements if each.prompts == prompts)
        for arm in arms:
            first = next(each for each in arms if each.baseline == arm.baseline != each.name)
            own, plain, drafted = (answers[name, prompts] for name in (arm.name, arm.baseline, first.name))
            speed, length = _ratios(own)
            rows.append(
                Row(
                    arm=arm.name,
                    prompts=prompts,
                    tokens=sum(len(each.token_ids) for each in own),
                    updates=sum(each.updates for each in own),
                    tokens_per_second=_estimate(speed),
                    speed_up=_estimate(speed / _ratios(plain)[0]),
                    acceptance_length=_estimate(length),
                    gain=None if own is plain else _estimate(length / _ratios(drafted)[1]),
                    by_quarter=by_position(own, -(-longest // QUARTERS), QUARTERS),
                    repeated=_repeated_share(own),
                    phases=_per_round(phases[arm.name], own) if arm.name in phases else None,
                )
            )
    return rows


def by_position(answers: Sequence[Measurement], width: int, count: int) -> list[float | None]:
    """Acceptance length of the rounds that begin in each stretch of `width` tokens."""
    sizes = np.concatenate([each.round_sizes for each in answers])
    starts = np.concatenate([np.cumsum(each.round_sizes) for each in answers]) - sizes
    stretches = (sizes[starts // width == place] for place in range(count))
    return [float(each.mean()) if each.size else None for each in stretches]


def _per_round(phases: Phases, answers: Sequence[Measurement]) -> Phases:
    updates, rounds = np.sum([(each.updates, len(each.round_sizes)) for each in answers], axis=0).tolist()
    return phases._replace(update=phases.update * updates / rounds)


def _ratios(answers: Sequence[Measurement]) -> Float[np.ndarray, "2 1+resamples"]:
    """Tokens per second and per round: as measured, then resampled, in the same way for every arm."""
    totals = np.zeros((1 + max(each.place for each in answers), 3))
    for each in answers:
        totals[each.place] += len(each.token_ids), each.seconds, len(each.round_sizes)
    resampled = np.random.default_rng(0).choice(totals, (_RESAMPLES, len(totals))).sum(1)
    tokens, seconds, rounds = np.vstack([totals.sum(0), resampled]).T
    return np.stack([tokens / seconds, tokens / rounds])


def _estimate(values: Float[np.ndarray, " 1+resamples"]) -> Estimate:
    return Estimate(float(values[0]), *np.percentile(values[1:], [2.5, 97.5]).tolist())


def _repeated_share(answers: Sequence[Measurement]) -> float:
    grams = [list(zip(*(each.token_ids[n:] for n in range(_GRAM)), strict=False)) for each in answers]
    return sum(len(each) - len(set(each)) for each in grams) / max(sum(map(len, grams)), 1)
