"""Admits requests, reads their prompts and decodes them, one bounded step at a time."""

import collections
import functools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import jax

from tts_jax.decoding.state import Status
from tts_jax.drafters.base import Weights
from tts_jax.drafters.memory import MemoryDrafter
from tts_jax.errors import NumericalError
from tts_jax.loading.footprint import Budget
from tts_jax.loading.pair import Pair
from tts_jax.planning.plan import Costs, Menu
from tts_jax.serving import guidance
from tts_jax.serving.batch import Batch, Round
from tts_jax.serving.device import Device, Form
from tts_jax.serving.filters import Filters
from tts_jax.serving.memory import Memory
from tts_jax.serving.pool import Match
from tts_jax.serving.request import Request, Requests
from tts_jax.serving.row import Row
from tts_jax.serving.submission import Event, Job, Legacy, Submission
from tts_jax.serving.totals import Occupancy, Totals
from tts_jax.serving.turns import Turns, uninterrupted

_NOT_FINITE = "the target's logits are not finite after {} tokens; its weights may be damaged"


class Scheduler:
    """Any thread may call it. It has no thread of its own: whoever waits for an event takes the next step.

    No decision reads a clock, so hosts that make the same calls take the same steps with nothing to exchange.

    Attributes:
        shared: The batch whose planner and adapter last as long as the scheduler.
        latest: The batch of the latest requests that could teach its drafter.
    """

    def __init__(self, device: Device, pair: Pair, budget: Budget, requests: Requests) -> None:
        self.device, self._requests, self._runs_ahead = device, requests, pair.device.runs_ahead
        self._menu_for = functools.cache(lambda size: pair.menu(max(size // budget.shards, 1)))
        self._costs_for = functools.partial(_costs, budget, pair.device.pays_for_padding)
        self._longest_round = 1 + max(
            guidance.LONGEST_RUN,
            guidance.SPARE_NODES + max(shape.length for shape in pair.menu(rows=1).shapes),
        )
        is_free = pair.on_cpu and budget.shape.size == 1
        self._memory = Memory(device, budget, pair.device.remembered_tokens, is_free)
        self._turns = Turns()
        self._inbox: collections.deque[tuple[Submission, Batch]] = collections.deque()
        self._batches: dict[Submission, Batch] = {}
        self._queue: collections.deque[Job] = collections.deque()
        self._reading: Row | None = None
        self._warm_forms: dict[Form, float] = {}
        self._last_tick = 0.0
        self.shared = self.latest = self._salted = self.private_batch()
        if self._menu_for(budget.shards).adapt != "off" and not device.adapts_by_row:
            self._salted = Batch(device, functools.partial(_frozen, self._menu_for), self._costs_for)
        self.totals, self.occupancy = Totals(), Occupancy()

    @property
    def busy(self) -> bool:
        return bool(self._inbox or self._batches)

    def private_batch(self) -> Batch:
        """Its answers depend on no other request, since it has its own planner, adapter and prefixes."""
        return Batch(self.device, self._menu_for, self._costs_for)

    def submit(
        self,
        requests: Sequence[Request],
        *,
        batch: Batch | None = None,
        salt: str | None = None,
        legacy: Legacy | None = None,
    ) -> Submission:
        """They join at the next step.

        Args:
            requests: Those of `Requests.make`.
            batch: One from `private_batch`, in place of the shared one.
            salt: They share prefixes only with requests of this salt, and nothing that is learned.
            legacy: That of a conversation's last turn, if they are its next.
        """
        submission = Submission(requests, salt, legacy)
        if requests:
            self._inbox.append((submission, batch or (self.shared if salt is None else self._salted)))
        return submission

    def cancel(self, submission: Submission) -> None:
        """Its rows are freed at the next step. It takes no lock, since the garbage collector may call it."""
        submission.cancelled = True

    def step(self) -> None:
        """Reads at most about one wide pass of prompts, and decodes one round of each batch."""
        with self._turns.take():
            self._step()

    def follow(self, submission: Submission) -> Generator[Event]:
        """Steps until it is done, and raises its failure, if any. To stop early cancels it."""
        try:
            while not submission.done or submission.events:
                with self._turns.take(unless=lambda: submission.events or submission.done) as has_turn:
                    if has_turn:
                        self._step()
                while submission.events:
                    yield submission.events.popleft()
        finally:
            self.cancel(submission)
        if submission.failure:
            raise submission.failure

    def warm_up(self, filters: Sequence[Filters]) -> None:
        """Compiles every size of batch with these filters, which are then all that it uses."""
        forms = {Form(size, each): math.inf for size in self.device.dimensions.sizes for each in filters}
        with self._turns.take():
            with uninterrupted():
                self._set_all_aside()
                self._memory.expect(math.inf)
            for batch in (self.private_batch(), self._salted, self.shared):
                batch.open(forms)
            self.device.prepare_scoring()
            self._warm_forms = forms
            self.device.allocate()

    def forget(self) -> None:
        """Drops what has been learned, and the prefixes. Unless it is warm, it frees the cache too."""
        with self._turns.take():
            with uninterrupted():
                self._set_all_aside()
                self._memory.forget_prefixes()
                for job in self._queue:
                    job.adapter = None
            self.latest = self.shared
            for batch in (self.shared, self._salted):
                batch.forget()
        self.free_cache()

    def replace_weights(self, weights: Weights) -> None:
        """Takes weights of the same shapes. Running answers go on under them, and no learning is lost."""
        with self._turns.take(), uninterrupted():
            self._set_all_aside()
            self._memory.forget_prefixes()
            self.device.weights = weights

    def free_cache(self) -> None:
        """Does nothing if the scheduler is warm, or has rows."""
        with self._turns.take():
            if not (self._warm_forms or self._memory.rows):
                self._memory.resize(0)

    def with_adapter[Value](self, use: Callable[[Any], Value]) -> Value:
        """Calls `use` with what the `latest` batch has learned, or None, while no step can change it.

        That is its `Adapter` or, if the memory is the drafter, the slots of its tables.
        """
        with self._turns.take():
            is_memory = isinstance(self.device.decoder.drafter, MemoryDrafter)
            return use(self.latest.slots if is_memory else self.latest.adapter)

    def _step(self) -> None:
        self._guarded(self._sweep, self._next_job)
        if self._queue and not self._reading:
            job = self._queue[0]
            # Compiling can take a minute, so Ctrl-C is obeyed here. Nothing is left half done by it.
            try:
                self._open(job)
            except Exception as error:
                job.submission.failure = error
        self._guarded(self._sweep, self._prefill, self._decode, self._sweep)

    def _guarded(self, *parts: Callable[[], object]) -> None:
        """A call that fails may have used up the cache, so every row is lost with it."""
        with uninterrupted():
            try:
                for part in parts:
                    part()
            except BaseException as error:
                jobs, self._reading = [row.job for row in self._memory.rows], None
                for batch in self._batches.values():
                    batch.clear()
                self._memory.resize(self.device.pages)
                self._queue.extendleft(reversed(jobs))
                if not isinstance(error, Exception):
                    raise
                for submission in self._batches:
                    submission.failure = error if submission.is_under_way else submission.failure

    def _sweep(self) -> None:
        """Takes in what has been submitted, and ends what has been cancelled, has failed or is finished."""
        while self._inbox:
            submission, batch = self._inbox.popleft()
            self._batches[submission] = batch
            self.latest = batch if submission.salt is None else self.latest
        for each in [each for each in self._batches if each.is_over]:
            for row in [row for row in self._memory.rows if row.job.submission is each]:
                self._remove(row)
            self._queue = collections.deque(job for job in self._queue if job.submission is not each)
            del self._batches[each]
            each.done = True
        if not (self._batches or self._warm_forms):
            self._memory.rest()
        running, unfinished = len(self._memory.rows), sum(each.unfinished for each in self._batches)
        self.occupancy = Occupancy(running, unfinished - running, self._memory.share_in_use)

    def _next_job(self) -> Job | None:
        """Those that have begun go first. Then submissions take turns, so that a large one blocks none."""
        while not self._queue and (submission := next((x for x in self._batches if x.waiting), None)):
            self._batches[submission] = self._batches.pop(submission)
            self._go_on(submission.next_job(self._requests))
        return self._queue[0] if self._queue else None

    def _open(self, job: Job) -> None:
        """Compiles what a job needs. If its batch has no rows, the planner may take on more."""
        batch, dimensions = self._batches[job.submission], self.device.dimensions
        if self._warm_forms:
            if batch.forms != self._warm_forms:
                batch.open(self._warm_forms)
            return
        if not self._memory.rows:
            each_row = max(job.answer.request.reach, *(each.reach for each in self._batches))
            self._memory.expect(each_row * -(-self._expected(self._batches) // dimensions.shards))
        if self._place(job) is None:
            return
        before = self.device.programs.compile_seconds
        if not job.answer.request.max_tokens:
            batch.open_to_read()
        elif not (batch.rows and self._has_seat(job)):
            self._open_to_decode(batch, job)
        if job.answer.unscored:
            self.device.prepare_scoring()
        job.answer.stats.compile_seconds += self.device.programs.compile_seconds - before

    def _open_to_decode(self, batch: Batch, job: Job) -> None:
        dimensions = self.device.dimensions
        own = [each for each, theirs in self._batches.items() if theirs is batch]
        beside = sum(row.shard == job.shard for row in batch.rows)
        rows = max(self._expected(own), dimensions.shards * (beside + 1))
        filters = {each.filters for each in own}
        size = min(x for x in dimensions.sizes if x >= rows)
        form = Form(size, filters.pop() if len(filters) == 1 else Filters.widest(filters))
        # One row has an opening after each answer, but several may have none before their last.
        tokens = job.answer.request.max_tokens if form.size == 1 else sum(each.tokens for each in own)
        batch.open({**(batch.forms if batch.rows else {}), form: tokens})

    def _prefill(self) -> None:
        """A batch gets its first row only at the start of a step, straight after it has been opened."""
        clock, spent = self.device.programs.clock, 0
        if not self._memory.rows:
            self._last_tick = clock()
        while spent < self.device.dimensions.widths[1]:
            started = clock()
            if not (row := self._reading or self._admit(may_be_first=not spent)):
                return
            batch = self._batches[row.job.submission]
            spent += batch.read(row, self._expected([x for x in self._batches if self._batches[x] is batch]))
            if ahead := [each.results for other in self._batches.values() for each in other.launched]:
                jax.block_until_ready(ahead)
                started = clock()
            jax.block_until_ready(row.stripe)
            row.job.answer.stats.prefill_seconds += (seconds := clock() - started)
            self._last_tick += seconds
            self._reading = row
            if row.length == row.job.length:
                self._end_reading(row, batch)

    def _end_reading(self, row: Row, batch: Batch) -> None:
        answer = row.job.answer
        if any(each and math.isnan(each) for each in answer.prompt_scores.logprobs):
            self._retry_or_fail(row)
        elif answer.request.max_tokens:
            self._reading = None
            batch.add(row)
        else:
            answer.finish_reason = "length"
            self._remove(row, is_level=True)
            self._go_on(row.job)

    def _admit(self, may_be_first: bool) -> Row | None:
        if not (job := self._next_job()):
            return None
        batch = self._batches[job.submission]
        if not (
            (batch.rows or may_be_first) and (match := self._place(job)) is not None and self._has_seat(job)
        ):
            return None
        row = self._memory.admit(job, (batch.scope, job.submission.salt), match)
        self._queue.popleft()
        if not job.answer.stats.prefill_seconds:
            job.answer.stats.cached_tokens = row.reused
            self.totals.prompt_tokens += job.length
            self.totals.cached_tokens += row.reused
        return row

    def _place(self, job: Job) -> Match | None:
        return self._memory.place(job, (self._batches[job.submission].scope, job.submission.salt))

    def _has_seat(self, job: Job) -> bool:
        batch = self._batches[job.submission]
        jobs = [*(row.job for row in batch.rows), job]
        return not job.answer.request.max_tokens or batch.form_for(jobs) is not None

    def _expected(self, submissions: Iterable[Submission]) -> int:
        return min(sum(each.unfinished for each in submissions), self.device.dimensions.sizes[-1])

    def _decode(self) -> None:
        for batch in dict.fromkeys(self._batches.values()):
            while batch.can_launch(self._runs_ahead) and self._make_room(batch):
                batch.launch()
        rounds = [batch.collect() for batch in dict.fromkeys(self._batches.values()) if batch.launched]
        now = self.device.programs.clock()
        seconds, self._last_tick = now - self._last_tick, now
        for submission in {row.job.submission for each in rounds for row in each.rows if row}:
            submission.decode_seconds += seconds
        for each in rounds:
            self.totals.updates += bool(each.updates and each.updates[0].applied.any())
            self.totals.rollbacks += each.plan.revision == "roll back"
            for place, row in enumerate(each.rows):
                if row and row in self._memory.rows:
                    self._absorb(row, each, place, seconds)

    def _make_room(self, batch: Batch) -> bool:
        """Gives its rows the pages for one more round. Returns whether any rows are left."""
        for row in [*batch.rows]:
            while row in batch.rows and (victim := self._memory.victim(row, self._longest_round)):
                self._set_aside(victim)
                self.totals.preemptions += 1
        return bool(batch.rows)

    def _absorb(self, row: Row, round: Round, place: int, seconds: float) -> None:
        job, answer = row.job, row.job.answer
        tokens, logprobs, count, status = jax.tree.map(lambda x: x[0, place].tolist(), round.results.info)
        if status == Status.FAILED:
            self._retry_or_fail(row)
            return

        row.length -= round.most_tokens - count
        likeliest = jax.tree.map(lambda x: x[0, place], round.results.likeliest)
        kept = answer.absorb(tokens[:count], logprobs, likeliest, plain=round.plan.work.shape is None)
        answer.stats.decode_seconds += seconds
        answer.stats.updates += bool(round.updates and round.updates[0].applied[place])
        self.totals.count_round(kept, int(round.results.drafted_tokens[0, place]))
        if answer.finish_reason:
            if self._batches[job.submission].end_period():
                answer.stats.updates += 1
                self.totals.updates += 1
            self._remove(row, is_level=status != Status.RUNNING and kept == count)
            self._go_on(job)
        else:
            job.report()

    def _retry_or_fail(self, row: Row) -> None:
        """Entries that are not finite spread to the tokens before them, which another prompt may share."""
        job, answer = row.job, row.job.answer
        self._remove(row)
        self._memory.forget_prefixes()
        job.reuses = False
        answer.forget_prompt_scores()
        if not row.reused:
            answer.fail(NumericalError(_NOT_FINITE.format(answer.stats.tokens)))
        self._go_on(job)

    def _go_on(self, job: Job) -> None:
        """Queues a job's next turn, if it has one. A turn that has an error ends at once."""
        while job.answer.finish_reason:
            job.report()
            if not (following := self._requests.after(job.answer.request, job.answer.result.answer)):
                job.submission.end(job)
                return
            job.answer = job.answer.followed_by(following)
        self._queue.appendleft(job)

    def _set_aside(self, row: Row) -> None:
        """Its text is read again later, but for what the cache still holds by then."""
        self._remove(row)
        self._queue.appendleft(row.job)

    def _set_all_aside(self) -> None:
        while self._memory.reserves and any(batch.rows for batch in self._batches.values()):
            self._guarded(self._sweep, self._decode, self._sweep)
        for row in self._memory.rows[::-1]:
            self._set_aside(row)

    def _remove(self, row: Row, is_level: bool = False) -> None:
        if row is self._reading:
            self._reading = None
        else:
            self._batches[row.job.submission].remove(row)
        self._memory.release(row, is_level)


def _costs(budget: Budget, pays_for_padding: bool, size: int, rows: int, length: float) -> Costs:
    return budget.estimates._replace(
        rows=-(-(size if pays_for_padding else rows) // budget.shards), length=length
    )


def _frozen(menu_for: Callable[[int], Menu], size: int) -> Menu:
    """Under "on" there are programs only for an adapter, so it uses the loaded one and never trains it."""
    menu = menu_for(size)
    return menu._replace(adapt="off", pretrained=menu.pretrained or menu.adapt == "on")
