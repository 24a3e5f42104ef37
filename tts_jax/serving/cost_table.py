"""The planner's costs, which are measured once and kept in the user's cache."""

import statistics
import time
from collections.abc import Callable
from typing import Annotated, Literal

import jax
import numpy as np
import pydantic

from tts_jax.core.sampling import Sampling
from tts_jax.loading import hardware
from tts_jax.planning.plan import Cost, Needs, Work
from tts_jax.serving.worker import Setup, Worker
from tts_jax.system import hosts
from tts_jax.system.storage import digest, source_digest
from tts_jax.system.stores import Store
from tts_jax.verify import RULES

_FEWEST_TRIALS, _MOST_TRIALS, _SECONDS_OF_TRIALS = 3, 9, 0.25
# Attention grows dearer with the text, and more so for a large tree, so each length has its own costs.
_LENGTHS = (1, 2048, 8192, 32_768, 131_072)

_Kind = Literal["round", "update"]
_Seconds = Annotated[float, pydantic.Field(gt=0, lt=1e4)]
_SecondsOrNone = Annotated[float, pydantic.Field(ge=0, lt=1e4)]


class _Stored(pydantic.BaseModel, extra="forbid"):
    software: dict[str, str]
    seconds: dict[str, tuple[_Seconds, _SecondsOrNone]] = {}


class CostTable:
    """The costs of one pair of models on one device, for `size` rows with the filters of `sampling`."""

    def __init__(self, setup: Setup, sampling: Sampling, size: int) -> None:
        self._setup, self._none_ended = setup, np.zeros(size, bool)
        self._store, self._key = Store("costs"), f"{digest(_subject(setup, sampling, size))}.json"
        self._stored = hosts.agreed(_parsed(self._store.get(self._key)) or _Stored(software=_software()))
        self._length = self._next_length = _LENGTHS[0]

    def expect(self, tokens: float) -> None:
        """From the next `meet` on, costs are for rows that hold about so many tokens."""
        self._next_length = max(length for length in _LENGTHS if length <= tokens)

    def round(self, work: Work) -> Cost:
        return Cost(*self._stored.seconds[self._name("round", work)])

    def update(self, work: Work) -> float:
        return self._stored.seconds[self._name("update", work)][0]

    def meet(self, needs: Needs, worker: Worker) -> None:
        """Has `worker` compile all that is needed, and measures what is missing, which empties its rows."""
        self._length = self._next_length
        asked: dict[_Kind, tuple[Work, ...]] = {"round": needs.timed_rounds, "update": needs.timed_updates}
        missing = [
            (kind, work)
            for kind, works in asked.items()
            for work in works
            if self._name(kind, work) not in self._stored.seconds
        ]
        worker.prepare([*needs.works, *(work for _, work in missing)], needs.trains)
        if not missing:
            return
        programs = self._setup.programs
        with programs.off_the_clock(), programs.progress("Measuring costs for the planner, once"):
            for kind, work in missing:
                cost = hosts.agreed(self._measure(kind, work, worker))
                self._stored.seconds[self._name(kind, work)] = cost
        if hosts.leads():
            self._store.put(self._key, self._stored.model_dump_json(indent=1).encode())

    def _name(self, kind: _Kind, work: Work) -> str:
        name = f"{kind}: {work.shape and tuple(work.shape)} × {work.rounds} at {self._length}"
        if not work.adapted:
            return name
        learner = self._setup.decoder.learner
        assert learner is not None
        return f"{name}, {learner.trains}, scope {learner.scope}, S {self._setup.menu.stride}"

    def _measure(self, kind: _Kind, work: Work, worker: Worker) -> Cost:
        with worker.on_dummy_text(self._length):
            return (self._measure_round if kind == "round" else self._measure_update)(work, worker)

    def _measure_round(self, work: Work, worker: Worker) -> Cost:
        def run(min_gain: float) -> float:
            return float(np.mean(worker.rounds(work, self._none_ended, min_gain).drafter_passes))

        if not (work.shape and work.shape.min_gain):
            (trials,) = _trials(worker, lambda: run(0))
            return Cost(statistics.median(seconds for seconds, _ in trials) / work.rounds)
        # No pass promises an infinite gain, and every pass promises more than none.
        idle, busy = _trials(worker, lambda: run(np.inf), lambda: run(0))
        fixed = statistics.median(seconds for seconds, _ in idle) / work.rounds
        slopes = [(seconds / work.rounds - fixed) / passes for seconds, passes in busy if passes]
        return Cost(fixed, max(statistics.median(slopes or [0]), 0))

    def _measure_update(self, work: Work, worker: Worker) -> Cost:
        for _ in range(self._setup.menu.stride // work.rounds):
            worker.rounds(work, self._none_ended, 0)
        (trials,) = _trials(worker, lambda: float(worker.update().loss[0]))
        return Cost(statistics.median(seconds for seconds, _ in trials))


def _trials(worker: Worker, *tasks: Callable[[], float]) -> list[list[tuple[float, float]]]:
    """Each task's seconds and results, interleaved. A first run is slower, and is not counted."""

    def timed(task: Callable[[], float]) -> tuple[float, float]:
        start = time.perf_counter()
        result = task()
        worker.wait()
        return time.perf_counter() - start, result

    timed(tasks[0])
    turns: list[list[tuple[float, float]]] = []
    deadline = time.perf_counter() + _SECONDS_OF_TRIALS
    while len(turns) < hosts.agreed(_MOST_TRIALS if time.perf_counter() < deadline else _FEWEST_TRIALS):
        turns.append([timed(task) for task in tasks])
    return [list(column) for column in zip(*turns, strict=True)]


def _subject(setup: Setup, sampling: Sampling, size: int) -> tuple[object, ...]:
    decoder, weights = setup.decoder, setup.weights
    dtypes = [sorted({str(x.dtype) for x in jax.tree.leaves(part)}) for part in weights[:2]]
    mesh = jax.typeof(jax.tree.leaves(weights.target)[0]).sharding.mesh.shape_tuple
    models, filters = (decoder.target, decoder.drafter, dtypes), jax.tree.structure(sampling)
    rule = [name for name, each in RULES.items() if each is decoder.rule]
    return hardware.description(), models, mesh, size, rule, filters


def _software() -> dict[str, str]:
    return {"tts-jax": source_digest(), "jax": jax.__version__}


def _parsed(contents: bytes | None) -> _Stored | None:
    """None if the table is missing, damaged, or from other software."""
    try:
        stored = _Stored.model_validate_json(contents or b"")
    except pydantic.ValidationError:
        return None
    return stored if stored.software == _software() else None
