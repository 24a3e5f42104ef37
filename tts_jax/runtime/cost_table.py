"""The planner's costs: each is measured when it is first asked for, and kept in the user's cache."""

import contextlib
import functools
import hashlib
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import pydantic

from tts_jax import hardware, hosts
from tts_jax.planning.plan import Cost, Work
from tts_jax.runtime.worker import Setup, Worker
from tts_jax.sampling import Sampling
from tts_jax.storage import cache_folder, replacing
from tts_jax.tree import NO_TOKEN

_FEWEST_TRIALS, _MOST_TRIALS, _SECONDS_OF_TRIALS = 3, 9, 2.0

_Seconds = Annotated[float, pydantic.Field(gt=0, lt=1e4)]
_SecondsOrNone = Annotated[float, pydantic.Field(ge=0, lt=1e4)]


class _Stored(pydantic.BaseModel, extra="forbid"):
    """All entries are measured on one size of cache, so that they can be compared."""

    software: dict[str, str]
    capacity: int = pydantic.Field(ge=256, le=512)
    seconds: dict[str, tuple[_Seconds, _SecondsOrNone]] = {}


class CostTable:
    """The costs of one pair of models on one device, for `size` rows.

    `sampling` and `capacity` are the caller's, so that it can reuse what is compiled here.
    """

    def __init__(self, setup: Setup, sampling: Sampling, size: int, capacity: int) -> None:
        self._setup, self._size = setup, size
        self._sampling = sampling._replace(
            temperature=np.ones(1, np.float32),
            max_tokens=np.full(1, 2**30, np.int32),
            end_tokens=np.full_like(sampling.end_tokens, NO_TOKEN),
        )
        self.path = cache_folder() / "costs" / f"{_digest(self._subject())}.json"
        self._stored = hosts.agreed(_read(self.path) or _Stored(software=_software(), capacity=capacity))

    def round(self, work: Work) -> Cost:
        return self._entry("round", work, self._measure_round)

    def update(self, work: Work) -> float:
        return self._entry("update", work, self._measure_update).fixed

    def _entry(self, kind: str, work: Work, measure: Callable[[Worker, Work], Cost]) -> Cost:
        name = f"{kind}: {work.shape and tuple(work.shape)} × {work.rounds}"
        if work.adapted:
            learner = self._setup.decoder.learner
            assert learner is not None
            name += f", {learner.trains}, scope {learner.scope}, S {self._setup.menu.stride}"
        if name not in self._stored.seconds:
            with self._setup.programs.off_the_clock():
                worker = Worker(self._setup, self._sampling, self._size, self._stored.capacity, running=True)
                self._stored.seconds[name] = hosts.agreed(measure(worker, work))
            if hosts.leads():
                _write(self.path, self._stored)
        return Cost(*self._stored.seconds[name])

    def _measure_round(self, worker: Worker, work: Work) -> Cost:
        def run(min_gain: float) -> float:
            return float(np.mean(worker.rounds(work, np.zeros(self._size, bool), min_gain).drafter_passes))

        if not (work.shape and work.shape.min_gain):
            (trials,) = self._trials(worker, lambda: run(0))
            return Cost(statistics.median(seconds for seconds, _ in trials) / work.rounds)
        # No pass promises an infinite gain, and every pass promises more than none.
        idle, busy = self._trials(worker, lambda: run(np.inf), lambda: run(0))
        fixed = statistics.median(seconds for seconds, _ in idle) / work.rounds
        slopes = [(seconds / work.rounds - fixed) / passes for seconds, passes in busy if passes]
        return Cost(fixed, max(statistics.median(slopes or [0]), 0))

    def _measure_update(self, worker: Worker, work: Work) -> Cost:
        for _ in range(self._setup.menu.stride // work.rounds):
            worker.rounds(work, np.zeros(self._size, bool), 0)
        (trials,) = self._trials(worker, lambda: float(worker.update().loss[0]))
        return Cost(statistics.median(seconds for seconds, _ in trials))

    def _trials(self, worker: Worker, *tasks: Callable[[], float]) -> list[list[tuple[float, float]]]:
        """Each task's seconds and results, interleaved. A first run compiles, and is not counted."""

        def timed(task: Callable[[], float]) -> tuple[float, float]:
            start = time.perf_counter()
            result = task()
            worker.wait()
            return time.perf_counter() - start, result

        timed(tasks[0])
        turns: list[list[tuple[float, float]]] = []
        deadline = time.perf_counter() + _SECONDS_OF_TRIALS
        with self._setup.programs.progress("Measuring costs for the planner, once"):
            while len(turns) < hosts.agreed(
                _MOST_TRIALS if time.perf_counter() < deadline else _FEWEST_TRIALS
            ):
                turns.append([timed(task) for task in tasks])
        return [list(column) for column in zip(*turns, strict=True)]

    def _subject(self) -> tuple[object, ...]:
        decoder, _, weights, _, _ = self._setup
        dtypes = [sorted({str(x.dtype) for x in jax.tree.leaves(part)}) for part in weights[:2]]
        mesh = jax.typeof(weights.target["model.norm.weight"]).sharding.mesh.shape_tuple
        return hardware.description(), decoder.target, decoder.drafter, dtypes, mesh, self._size


@functools.cache
def _software() -> dict[str, str]:
    """The source stands for the version, which a pull into a clone need not change."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return {"tts-jax": _digest(sources), "jax": jax.__version__}


def _digest(subject: object) -> str:
    return hashlib.sha256(repr(subject).encode()).hexdigest()[:24]


def _read(path: Path) -> _Stored | None:
    """None if the table is missing, damaged, or from other software."""
    try:
        stored = _Stored.model_validate_json(path.read_bytes())
    except (OSError, pydantic.ValidationError):
        return None
    return stored if stored.software == _software() else None


def _write(path: Path, stored: _Stored) -> None:
    # A table that cannot be kept is only measured again.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(stored.model_dump_json(indent=1).encode())
