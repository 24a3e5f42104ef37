"""Rows that are decoded together, with their planner and what their drafter has learned."""

import collections
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tts_jax.adapt.learner import Adapter, UpdateInfo
from tts_jax.decoding.joining import spare_nodes
from tts_jax.decoding.state import Rounds, Status
from tts_jax.drafters.tables import Tables
from tts_jax.planning.plan import Audit, Costs, Menu, Needs, Outcome, Plan, Revision, Work
from tts_jax.planning.planner import Planner
from tts_jax.serving.device import Device, Form, Lesson
from tts_jax.serving.filters import Filters
from tts_jax.serving.guidance import SPARE_NODES
from tts_jax.serving.request import Request
from tts_jax.serving.row import Row
from tts_jax.serving.steps import Rows, Seats
from tts_jax.serving.submission import Job


class Round(NamedTuple):
    """One round of `rows`, some of which may have left by the time that it is read.

    Attributes:
        updates: The adapter's own, and in an audit those of the starting weights and the last good adapter.
        most_tokens: What its rows' lengths were raised by when it began.
    """

    plan: Plan
    most_tokens: int
    rows: list[Row | None]
    results: Rounds
    updates: list[UpdateInfo]

    @property
    def outcome(self) -> Outcome:
        info = self.results.info
        audit = Audit(*(float(each.agreement.sum()) for each in self.updates)) if self.plan.audit else None
        counts = np.where(info.status == Status.RUNNING, info.counts, 0)[0]
        # A grammar or the memory may have added tokens, which say nothing of the drafter.
        return Outcome(
            np.minimum(counts, self.plan.work.most_tokens), int(self.results.drafter_passes[0]), audit
        )


class Batch:
    """Its rows sit in the smallest of its `forms` that has a seat for each.

    Attributes:
        rows: In the order in which they joined.
        forms: Those that have been compiled, with the tokens that they were planned for.
        launched: The rounds that the host has yet to read.
        adapter: What all of its rows share, once they use one.
        slots: Those of the memory's tables, once it has any.
        scope: Tells its prefixes from those of other batches, whose drafters have learned other things.
    """

    def __init__(
        self, device: Device, menu_for: Callable[[int], Menu], costs_for: Callable[[int, int, float], Costs]
    ) -> None:
        """`costs_for` takes the size of a batch, its rows and their mean length."""
        self._device, self._menu_for, self._costs_for = device, menu_for, costs_for
        self._state: Rows | None = None
        self._seated: list[Row | None] = []
        self._seats: Seats | None = None
        self._is_guided = False
        self._lessons: collections.deque[Lesson] = collections.deque(maxlen=device.decoder.stride)
        self.rows: list[Row] = []
        self.launched: collections.deque[Round] = collections.deque()
        self.forms: Mapping[Form, float]
        self.scope, self._scopes = object(), itertools.count(1)
        self.forget()

    def open(self, forms: Mapping[Form, float]) -> None:
        """Compiles all that the planner may need in these forms, which replace any others."""
        for size, tokens in {form.size: tokens for form, tokens in forms.items()}.items():
            # A shape that pays in a full batch pays in any. If none does, one may while it is emptiest.
            costs = self._costs_for(size, size, 0)
            if not self._planner.could_draft(size, costs):
                costs = self._costs_for(size, self._device.dimensions.fewest_rows(size), 0)
            self._planner.open(size, costs, tokens)
        self.forms = forms
        self._device.prepare({form: self._planner.needs(form.size) for form in forms})

    def open_to_read(self) -> None:
        """Compiles what a request needs that generates nothing."""
        form = Form(self._device.dimensions.shards, Filters(enabled=False))
        self._device.prepare({form: Needs(works=(), adapted=(self._planner.adapted,))})

    def forget(self) -> None:
        """Starts again from the loaded adapter, with a fresh planner. It must have no rows."""
        self._planner = Planner(self._menu_for)
        self.adapter: Adapter | None = None
        self._last_good: Adapter | None = None
        self._audited: Adapter | None = None
        self.slots: jax.Array | None = None
        self.forms = {}

    def form_for(self, jobs: Sequence[Job]) -> Form | None:
        size = self._device.dimensions.shards * max(collections.Counter(job.shard for job in jobs).values())
        suitable = (
            form
            for form in sorted(self.forms, key=lambda form: (form.size, form.filters.price))
            if form.size >= size and all(form.filters.suit(job.answer.request) for job in jobs)
        )
        return next(suitable, None)

    def read(self, row: Row, expected: int) -> int:
        """Reads a piece of a row's prompt, and returns its tokens. So many rows are `expected` in all."""
        adapter = self._adapter(self._planner.adapted)
        tokens = row.read(adapter)
        if row.job.answer.request.max_tokens:
            size = min((x.size for x in self.forms if x.size >= expected), default=max(self.forms).size)
            if self._planner.would_draft(size, self._costs_for(size, min(expected, size), row.length)):
                row.catch_up(adapter)
        row.offer_prompt()
        return tokens

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._seats = None

    def remove(self, row: Row) -> None:
        """Gives the row its state back."""
        if row in self._seated:
            self._unseat(self._seated.index(row))
        self.rows.remove(row)
        if not self.rows:
            self.clear()

    def clear(self) -> None:
        """Drops its rows without a look at the device, and any adapter that a failed call used up."""
        self.rows, self._seated, self._state, self._seats = [], [], None, None
        self.launched.clear()
        for _, current in self._lessons:
            current[:] = False
        if any(each.is_deleted() for each in jax.tree.leaves(self.adapter)):
            self.adapter, self._last_good, self._audited = self._last_good, None, None
        if self.slots is not None and self.slots.is_deleted():
            self.slots = None

    def can_launch(self, runs_ahead: bool) -> bool:
        """A grammar must have seen one round's tokens before it can mask the next."""
        waits = self._is_guided or any(row.job.answer.matcher for row in self.rows)
        return len(self.launched) <= (runs_ahead and not waits)

    def launch(self) -> None:
        """Starts a round. Each row must have the pages for the longest that the menu has."""
        device, seats = self._device, self._seat_rows()
        matchers = [row.job.answer.matcher if row else None for row in self._seated]
        guide = device.guide(matchers) if self._is_guided else None
        forced = guide.runs if guide else np.zeros(len(matchers), int)
        # Nothing is drafted while the grammars force a long run in every row.
        is_forced = forced[np.asarray(seats.occupied)].min() > SPARE_NODES
        plan = Plan(Work(None)) if is_forced else self._plan()
        work, adapter = plan.work, self._adapter(plan.work.adapted)
        if work.shape:
            added = guide.spare if guide else device.decoder.joins * spare_nodes(work.shape)
        else:
            added = int(forced.max())
        most_tokens = work.most_tokens + added
        for row in self.rows:
            if work.shape and row.unread:
                self._catch_up(row, adapter)
            if device.lags and not work.shape:
                row.unread += 1 + int(forced[self._seated.index(row)])
            row.length += most_tokens

        assert self._state is not None
        call = (self._state._replace(tables=self._tables()), seats, adapter, work, plan.min_gain)
        state, results = device.decode_guided(*call, guide) if guide else device.decode(*call)
        self._state, self.slots = state._replace(tables=None), state.tables.slots if state.tables else None
        if results.examples is not None:
            self._lessons.append((results.examples, np.array(seats.occupied)))
        arrays = results._replace(examples=None), self._update(plan.audit) if plan.update else []
        self.launched.append(Round(plan, most_tokens, [*self._seated], *jax.copy_to_host_async(arrays)))

    def collect(self) -> Round:
        """Waits for the oldest round. A plan follows from those collected, however many more are ready."""
        plan, most_tokens, rows, *arrays = self.launched.popleft()
        collected = Round(plan, most_tokens, rows, *jax.device_get(arrays))
        self._planner.observe(plan, collected.outcome)
        return collected

    def end_period(self) -> bool:
        """Learns from the rounds of a last row that is about to leave. Returns whether that took a step."""
        if len(self.rows) > 1 or not (rounds := self._planner.end_period()):
            return False
        lessons = [*self._lessons][-rounds:]
        (examples, current), padding = lessons[0], self._device.decoder.stride - rounds
        self._lessons.extend([(examples, np.zeros_like(current))] * padding + lessons)
        return bool(jax.device_get(self._update(audits=False)[0].applied).any())

    def _tables(self) -> Tables | None:
        if not (memoriser := self._device.decoder.memoriser):
            return None
        slots = self._device.fresh_slots() if self.slots is None else self.slots
        scopes = np.zeros(len(self._seated), np.uint32)
        for place, row in enumerate(self._seated):
            if row and (memoriser.scope == "request" or row.job.submission.salt is not None):
                scopes[place] = row.job.scope = row.job.scope or next(self._scopes)
        return Tables(slots, scopes)

    def _plan(self) -> Plan:
        size, length = len(self._seated), statistics.fmean(row.length for row in self.rows)
        plan = self._planner.plan(size, self._costs_for(size, len(self.rows), length))
        self._revise(plan.revision)
        return plan

    def _seat_rows(self) -> Seats:
        """Rows move only when the batch changes size."""
        device = self._device
        if self._seats is None:
            form = self.form_for([row.job for row in self.rows])
            assert form is not None
            if form.size != len(self._seated):
                for place in range(len(self._seated)):
                    self._unseat(place)
                self._state, self._seated = device.empty(form.size), [None] * form.size
            for row in (row for row in self.rows if row.stripe):
                first = row.shard * form.size // device.dimensions.shards
                self._seated[place := self._seated.index(None, first)] = row
                self._put(row, place)
            self._seats, self._is_guided = device.seats(self._requests, form.filters), form.filters.guided
        return self._with_pages(self._seats)

    @property
    def _requests(self) -> list[Request | None]:
        return [row.job.answer.request if row else None for row in self._seated]

    def _with_pages(self, seats: Seats) -> Seats:
        return seats._replace(table=self._device.table([row.pages if row else () for row in self._seated]))

    def _unseat(self, place: int) -> None:
        if row := self._seated[place]:
            self._take(row, place)
        self._seated[place] = self._seats = None
        for _, current in self._lessons:
            current[place : place + 1] = False

    def _catch_up(self, row: Row, adapter: Adapter | bool) -> None:
        self._take(row, place := self._seated.index(row))
        row.catch_up(adapter)
        self._put(row, place)

    def _take(self, row: Row, place: int) -> None:
        assert self._state is not None
        row.stripe = self._device.take(self._state, place)

    def _put(self, row: Row, place: int) -> None:
        assert self._state is not None
        assert row.stripe is not None
        self._state, row.stripe = self._device.put(self._state, row.stripe, place), None

    def _adapter(self, adapted: bool) -> Adapter | bool:
        if not adapted or self._device.adapts_by_row:
            return adapted
        self.adapter = self.adapter or self._device.fresh_adapter(1)
        return self.adapter

    def _update(self, audits: bool) -> list[UpdateInfo]:
        """Trains the adapter on the latest S rounds. The rows must sit where they sat in those."""
        device, state = self._device, self._state
        seats = self._with_pages(device.seats(self._requests))
        assert state is not None
        others = [device.fresh_adapter(len(self._seated))] if audits else []
        others += [device.copy(self._last_good)] if audits and self._last_good else []
        scores = [device.update(state, seats, each, self._lessons)[1] for each in others]
        if state.adapter:
            own, info = device.update(state, seats, state.adapter, self._lessons)
            self._state = state._replace(adapter=own)
        else:
            assert self.adapter is not None
            self._audited = device.copy(self.adapter) if audits else self._audited
            self.adapter, info = device.update(state, seats, self.adapter, self._lessons)
        return [info, *scores]

    def _revise(self, revision: Revision | None) -> None:
        device = self._device
        if revision == "keep":
            self._last_good = self._audited
        elif revision == "roll back" and self._last_good:
            self.adapter = device.copy(self._last_good)
        elif revision == "forget":
            self.adapter = self._last_good = self._audited = None
            if self._state and self._state.adapter:
                self._state = self._state._replace(adapter=device.fresh_adapter(len(self._seated)))
