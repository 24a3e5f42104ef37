"""Rows that each take one request after another, decoded a planned chunk at a time."""

import collections
import contextlib
from typing import NamedTuple

import jax
import numpy as np

from tts_jax import hosts
from tts_jax.adapt.learner import Adapter, UpdateInfo
from tts_jax.engine.state import Rounds, Status, StepInfo
from tts_jax.planning.plan import Outcome, Plan
from tts_jax.planning.planner import Planner
from tts_jax.runtime import buckets
from tts_jax.runtime.answer import Answer, Clocks
from tts_jax.runtime.worker import Setup, Worker
from tts_jax.sampling import Sampling


class _Chunk(NamedTuple):
    rounds: Rounds
    update: UpdateInfo | None
    audit: UpdateInfo | None

    def outcome(self) -> Outcome:
        info = self.rounds.info
        agreement = None
        if self.update and self.audit:
            agreement = (float(self.update.agreement.sum()), float(self.audit.agreement.sum()))
        counts = np.where(info.status == Status.RUNNING, info.counts, 0)
        return Outcome(counts, np.asarray(self.rounds.drafter_passes), agreement)


class _Launched(NamedTuple):
    """A row may have a new answer by the time that the chunk is read."""

    plan: Plan
    chunk: _Chunk
    answers: dict[int, Answer]


class Batch:
    """Decodes `size` rows, whose requests use the same filters as `sampling`.

    Attributes:
        answers: Those under way, by row.
    """

    def __init__(
        self,
        setup: Setup,
        planner: Planner,
        sampling: Sampling,
        size: int,
        capacity: int,
        adapter: Adapter | None,
    ) -> None:
        self._planner, self._programs, self._runs_ahead = planner, setup.programs, setup.device.runs_ahead
        self._worker = Worker(setup, sampling, size, capacity, adapter)
        self._least_capacity, self._prefill_seconds = capacity, 0.0
        self._launched: collections.deque[_Launched] = collections.deque()
        self._next: Plan | None = None
        self.size = size
        self.answers: dict[int, Answer] = {}

    @property
    def adapter(self) -> Adapter | None:
        return self._worker.adapter

    @property
    def clocks(self) -> Clocks:
        decoding = self._programs.clock() - self._prefill_seconds
        return Clocks(self._programs.compile_seconds, self._prefill_seconds, decoding)

    def start(self, row: int, answer: Answer) -> None:
        """Reads a prompt into a row. The cache shrinks if a long answer has left it."""
        before, self.answers[row] = self.clocks, answer
        worker, adapted = self._worker, self._planner.adapted
        # In a larger batch, a later prompt may yet change the capacity.
        if self.size == 1 and not self._launched:
            self._next = self._next or hosts.agreed(self._planner.plan())
        worker.resize(self._capacity(self._next))
        with worker.preparing(self._next.work) if self._next else contextlib.nullcontext():
            worker.admit(row, answer.request, adapted)
            worker.wait()
        self._prefill_seconds += self.clocks.decode_seconds - before.decode_seconds
        answer.begin(before, self.clocks)

    def step(self) -> dict[int, Answer]:
        """Reads one chunk into the answers, and returns those that it ended, whose rows are now free.

        A plan follows from the chunks that have been read, however many more are ready.
        """
        while len(self._launched) <= self._runs_ahead:
            self._launch()
        plan, chunk, answers = self._launched.popleft()
        chunk = jax.device_get(chunk)
        self._planner.observe(plan, chunk.outcome())
        current, clocks = {row: x for row, x in answers.items() if self.answers.get(row) is x}, self.clocks
        for row, answer in current.items():
            answer.absorb(StepInfo(chunk.rounds.info, chunk.update), row, clocks)
        return {row: self.answers.pop(row) for row, answer in current.items() if answer.finish_reason}

    def _launch(self) -> None:
        worker = self._worker
        idle = ~np.isin(range(self.size), list(self.answers))
        plan, ended = hosts.agreed((self._next or self._planner.plan(), idle))
        worker.resize(max(worker.capacity, self._capacity(plan)))
        self._next = None
        if plan.forget:
            worker.adapter = None
        rounds = worker.rounds(plan.work, ended, plan.min_gain)
        chunk = _Chunk(
            rounds, worker.update() if plan.update else None, worker.audit() if plan.audit else None
        )
        self._launched.append(_Launched(plan, jax.copy_to_host_async(chunk), dict(self.answers)))

    def _capacity(self, coming: Plan | None) -> int:
        """The bucket that holds all that unread plans and this one may add, and their drafter's scratch."""
        headroom = 0
        for (shape, rounds, _), *_ in filter(None, (coming, *(each.plan for each in self._launched))):
            headroom += rounds + (shape.length * (rounds + shape.drafts) if shape else 0)
        needed = max(
            len(answer.request.tokens)
            + min(answer.stats.tokens + max(headroom, 1), answer.request.max_tokens)
            for answer in self.answers.values()
        )
        return max(self._least_capacity, buckets.holding(needed))
