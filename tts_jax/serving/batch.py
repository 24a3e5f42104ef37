"""Rows that each take one request after another, decoded a planned chunk at a time."""

import collections
import statistics
from typing import NamedTuple

import jax
import numpy as np

from tts_jax.adapt.learner import Adapter, UpdateInfo
from tts_jax.core.sampling import Sampling
from tts_jax.decoding.state import Rounds, Status, StepInfo
from tts_jax.loading import buckets
from tts_jax.planning.plan import Outcome, Plan
from tts_jax.planning.planner import Planner
from tts_jax.serving.answer import Answer, Clocks
from tts_jax.serving.cost_table import CostTable
from tts_jax.serving.worker import Setup, Worker
from tts_jax.system import hosts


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
        self, setup: Setup, sampling: Sampling, size: int, capacity: int, adapter: Adapter | None = None
    ) -> None:
        self._programs, self._runs_ahead = setup.programs, setup.device.runs_ahead
        self._worker = Worker(setup, sampling, size, capacity, adapter)
        self._costs = CostTable(setup, sampling, size)
        self._planner = Planner(setup.menu, self._costs)
        self._prefill_seconds = 0.0
        self._launched: collections.deque[_Launched] = collections.deque()
        self.size = size
        self.answers: dict[int, Answer] = {}

    @property
    def adapter(self) -> Adapter | None:
        return self._worker.adapter

    @property
    def clocks(self) -> Clocks:
        decoding = self._programs.clock() - self._prefill_seconds
        return Clocks(self._programs.compile_seconds, self._prefill_seconds, decoding)

    def start(self, starting: dict[int, Answer], tokens: int) -> None:
        """Reads prompts into their rows, and takes them out of `starting`.

        If no answer is under way, it first prepares all that the next `tokens` tokens may need, which
        is the only time that anything is compiled or measured. An answer that needs a larger cache is
        left to wait for such an opening.
        """
        compile_seconds = self._programs.compile_seconds
        if not self.answers:
            self._costs.expect(statistics.fmean(len(each.request.tokens) for each in starting.values()))
            self._open(max(map(_reach, starting.values())), tokens)
        for row in [row for row, answer in starting.items() if _reach(answer) <= self._worker.capacity]:
            before = self.clocks._replace(compile_seconds=compile_seconds)
            self.answers[row] = answer = starting.pop(row)
            self._worker.admit(row, answer.request, self._planner.adapted)
            self._worker.wait()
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
        plan, ended = hosts.announced((self._planner.plan(), idle))
        if plan.forget:
            worker.adapter = None
        rounds = worker.rounds(plan.work, ended, plan.min_gain)
        chunk = _Chunk(
            rounds, worker.update() if plan.update else None, worker.audit() if plan.audit else None
        )
        self._launched.append(_Launched(plan, jax.copy_to_host_async(chunk), dict(self.answers)))

    def _open(self, reach: int, tokens: int) -> None:
        if reach > self._worker.capacity:
            self._worker.grow(buckets.holding(reach))
        for needs in self._planner.open(tokens):
            self._costs.meet(needs, self._worker)


def _reach(answer: Answer) -> int:
    return len(answer.request.tokens) + answer.request.max_tokens
