"""Drives one batch of prompts through the device, a planned chunk at a time."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tts_jax.adapt.learner import Adapter, UpdateInfo
from tts_jax.engine.state import Rounds, Status, StepInfo
from tts_jax.planning.plan import Outcome, Plan
from tts_jax.planning.planner import Planner
from tts_jax.runtime.request import Request, stack_sampling
from tts_jax.runtime.worker import Setup, Worker

# Each bucket is compiled apart, so the smallest is kept for batches that cannot outgrow it.
_SMALLEST_BUCKET, _USUAL_FIRST_BUCKET = 256, 512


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


def first_bucket(requests: Sequence[Request]) -> int:
    longest = max(len(request.tokens) + request.max_tokens for request in requests)
    return _SMALLEST_BUCKET if longest <= _SMALLEST_BUCKET else _USUAL_FIRST_BUCKET


class Batch:
    """Decodes `size` rows. Spare rows stay idle."""

    def __init__(
        self, setup: Setup, planner: Planner, requests: Sequence[Request], size: int, adapter: Adapter | None
    ) -> None:
        self._planner, self._runs_ahead = planner, setup.device.runs_ahead
        self._prompts = [request.tokens for request in requests] + [[]] * (size - len(requests))
        rows = [*requests, *[requests[0]] * (size - len(requests))]
        self._lengths = np.array([len(prompt) for prompt in self._prompts], np.int32)
        self._final_lengths = self._lengths + [row.max_tokens for row in rows]
        self._ended = self._lengths == 0
        self._least_bucket = first_bucket(requests)

        planner.start_batch()
        self._first_plan = planner.plan()
        key_data = np.stack([row.key_data for row in rows])
        capacity = self._bucket([self._first_plan] * (1 + self._runs_ahead))
        self._worker = Worker(setup, key_data, stack_sampling(rows), capacity, adapter)

    @property
    def adapter(self) -> Adapter | None:
        return self._worker.adapter

    def prefill(self) -> None:
        self._worker.prefill(self._prompts, self._planner.adapted)
        self._worker.wait()

    def steps(self) -> Iterator[StepInfo]:
        """Yields each chunk's results, as NumPy arrays, until every row has ended.

        A plan follows from the chunks that have been read, however many more are ready.
        """
        plans = itertools.chain([self._first_plan], iter(self._planner.plan, None))
        launched: collections.deque[tuple[Plan, _Chunk]] = collections.deque()
        while not self._ended.all():
            while len(launched) <= self._runs_ahead:
                plan = next(plans)
                if (
                    capacity := self._bucket([plan, *(each for each, _ in launched)])
                ) > self._worker.capacity:
                    self._worker.grow(capacity)
                launched.append((plan, jax.copy_to_host_async(self._launch(plan))))
            plan, chunk = launched.popleft()
            chunk = jax.device_get(chunk)
            self._planner.observe(plan, chunk.outcome())
            info = chunk.rounds.info
            self._lengths += info.counts.sum(0)
            self._ended |= np.asarray(info.status[-1]) != Status.RUNNING
            yield StepInfo(info, chunk.update)

    def end(self, row: int) -> None:
        """Ends a row for a reason that only the host can see."""
        self._ended[row] = True

    def _launch(self, plan: Plan) -> _Chunk:
        worker = self._worker
        if plan.forget:
            worker.adapter = None
        rounds = worker.rounds(plan.work, self._ended.copy(), plan.min_gain)
        return _Chunk(
            rounds, worker.update() if plan.update else None, worker.audit() if plan.audit else None
        )

    def _bucket(self, unread: Sequence[Plan]) -> int:
        """The power of two that holds all that these plans may add, and their drafter's scratch."""
        headroom = 0
        for (shape, rounds, _), *_ in unread:
            headroom += rounds + (shape.length * (rounds + shape.drafts) if shape else 0)
        needed = np.minimum(self._lengths + headroom, self._final_lengths)[~self._ended].max()
        return max(self._least_bucket, 1 << int(needed - 1).bit_length())
