"""Holds the weights and the KV cache, and runs the compiled steps on them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tts_jax.adapt.learner import Adapter, Examples, UpdateInfo, fresh_adapter
from tts_jax.core.tree import NO_TOKEN
from tts_jax.decoding.decoder import Decoder
from tts_jax.decoding.logprobs import Likeliest
from tts_jax.decoding.state import Rounds
from tts_jax.drafters.base import TrainableDrafter, Weights
from tts_jax.drafters.none import NoDrafter
from tts_jax.drafters.tables import Tables
from tts_jax.models.cache import SPARE_PAGE, pages_for
from tts_jax.models.network import Tensors
from tts_jax.planning.plan import Needs, Work
from tts_jax.serving import steps
from tts_jax.serving.filters import Filters
from tts_jax.serving.guidance import SPARE_NODES, Guide
from tts_jax.serving.programs import Call, Programs
from tts_jax.serving.request import Request
from tts_jax.serving.steps import Pools, Rows, Seats, Start
from tts_jax.text.grammar import Matcher
from tts_jax.verify import RuleWithMemory

Lesson = tuple[Examples, Bool[np.ndarray, " B"]]
"""A round's examples, and the rows whose answer is still the one that they came from."""


class Dimensions(NamedTuple):
    """What is the same in all of an engine's programs.

    Attributes:
        sizes: Those that a batch may have, in ascending order.
        capacity: The most tokens in a row.
        widths: Of a narrow and a wide pass of prefill.
        end_tokens: The most that a request has.
        suppressed: The ids that are never generated.
    """

    sizes: tuple[int, ...]
    capacity: int
    widths: tuple[int, int]
    end_tokens: int
    suppressed: Sequence[int] = ()

    @property
    def shards(self) -> int:
        """The pools, and so the rows of a stripe."""
        return self.sizes[0]

    def fewest_rows(self, size: int) -> int:
        """That need a batch of this size."""
        return 1 + max((each for each in self.sizes if each < size), default=0)


def batch_sizes(shards: int, most: int) -> tuple[int, ...]:
    """Each is compiled apart, so there are few."""
    return (*(size for power in range(most.bit_length()) if (size := shards * 4**power) < most), most)


class Form(NamedTuple):
    """What a round's program depends on, beside the planner's choice."""

    size: int
    filters: Filters


class Device:
    """Every call returns without waiting. Rows and adapters that are passed to one are used up by it.

    Attributes:
        pages: Those of each pool that rows can use.
        window_tables: For each pool, the page that holds the sliding-window layers' part of each page.
        lags: Whether the drafter reads apart from the target, and only when it is about to draft.
        adapts_by_row: Whether each row has an adapter of its own, which then goes wherever the row does.
    """

    def __init__(
        self,
        decoder: Decoder,
        dimensions: Dimensions,
        programs: Programs,
        load: Callable[[], Weights],
        shapes: Callable[[], Weights | None] = lambda: None,
    ) -> None:
        """If the `shapes` of the weights are known, the first programs compile while they `load`."""
        self.decoder, self.dimensions, self.programs = decoder, dimensions, programs
        self._load, self._shapes = load, shapes
        self._has_windows = decoder.target.config.window is not None
        self.lags = isinstance(decoder.drafter, TrainableDrafter) and not decoder.drafter.taps
        self.adapts_by_row = decoder.learner is not None and decoder.learner.scope == "request"
        self._pools: Pools | None
        self.resize(0)
        self._prepared: set[tuple[int, Form, Needs]] = set()

    @functools.cached_property
    def weights(self) -> Weights:
        return self._load()

    @functools.cached_property
    def blank(self) -> Rows:
        """An empty stripe, which is never used up."""
        return self.empty(self.dimensions.shards)

    def resize(self, pages: int, window_pages: int = 0) -> None:
        """Drops the pools. New ones are made when they are first needed, so there are never two sets."""
        self.pages, self._window_pages, self._pools = pages, window_pages, None
        self.window_tables = np.full((self.dimensions.shards, pages + 1), SPARE_PAGE, np.int32)

    def allocate(self) -> None:
        jax.block_until_ready((self._made_pools(), self.blank))

    def prepare(self, needs: dict[Form, Needs]) -> None:
        """Compiles all that it takes to admit requests to such batches, and to run those plans on them."""
        if wanted := {(self.pages, *each) for each in needs.items()} - self._prepared:
            with self.programs.preparing() as prepare:
                weights = vars(self).get("weights") or self._shapes() or self.weights
                for form, each in needs.items():
                    self._rehearse(prepare, weights, form, each)
                _ = self.weights
            self._prepared |= wanted

    def prepare_scoring(self) -> None:
        with self.programs.preparing() as prepare:
            for width in self.dimensions.widths:
                hidden = np.zeros((width, self.decoder.target.config.hidden_size), np.float32)
                prepare(self._score(hidden, np.zeros(0, np.int32)))

    def seats(self, requests: Sequence[Request | None], filters: Filters | None = None) -> Seats:
        """With no pages yet. Only a round needs `filters`."""
        own = self.dimensions
        return Seats(
            occupied=np.array([each is not None for each in requests]),
            table=(table := self.table([()] * len(requests))),
            window_table=self.in_windows(table),
            prompt_lengths=np.array([len(each.tokens) if each else 0 for each in requests], np.int32),
            key_data=np.array([each.key_data if each else (0, 0) for each in requests], np.uint32),
            sampling=filters.sampling(requests, own.end_tokens, own.suppressed) if filters else None,
        )

    def table(self, pages: Sequence[Sequence[int]]) -> Int[np.ndarray, "B J"]:
        table = np.full((len(pages), pages_for(self.dimensions.capacity)), SPARE_PAGE, np.int32)
        for row, own in zip(table, pages, strict=True):
            row[: len(own)] = own
        return table

    def in_windows(self, pages: Int[np.ndarray, "B ..."]) -> Int[np.ndarray, "B ..."] | None:
        """The window pages of some rows' pages, if the target has a window."""
        if not self._has_windows:
            return None
        by_pool = pages.reshape(self.dimensions.shards, -1)
        return np.take_along_axis(self.window_tables, by_pool, axis=1).reshape(pages.shape)

    def empty(self, size: int) -> Rows:
        return self.programs.run(self._empty(self.weights, size))

    def begin(self, like: Rows, start: Start) -> Rows:
        self._pools, stripe = self.programs.run(Call(steps.begin, (self._made_pools(), like, start)))
        return stripe

    def prefill(
        self, stripe: Rows, seats: Seats, adapter: Adapter | bool, tokens: Int[np.ndarray, " P"], width: int
    ) -> tuple[Rows, Float[Array, "W H"]]:
        """`adapter` is the shared one, or else says whether the rows' own are used."""
        self._pools, stripe, hidden = self.programs.run(
            self._prefill(self._on(stripe, seats), adapter, tokens, width)
        )
        return stripe, hidden

    def score(
        self, hidden: Float[Array, "W H"], tokens: Int[np.ndarray, " P"]
    ) -> tuple[Float[Array, " W"], Likeliest]:
        """Of the token that follows each hidden state of a `prefill`."""
        return self.programs.run(self._score(hidden, tokens))

    def catch_up(self, stripe: Rows, seats: Seats, adapter: Adapter | bool, width: int) -> Rows:
        self._pools, stripe = self.programs.run(self._catch_up(self._on(stripe, seats), adapter, width))
        return stripe

    def decode(
        self, rows: Rows, seats: Seats, adapter: Adapter | bool, work: Work, min_gain: float
    ) -> tuple[Rows, Rounds]:
        self._pools, rows, rounds = self.programs.run(
            self._round(steps.decode, self._on(rows, seats), adapter, work, np.float32(min_gain))
        )
        return rows, rounds

    def guide(self, matchers: Sequence[Matcher | None]) -> Guide:
        """A rule's memory has the length of its drafts, and a drafter with taps cannot run ahead of them."""
        decoder = self.decoder
        spare = 0 if isinstance(decoder.rule, RuleWithMemory) else SPARE_NODES
        return Guide(matchers, decoder.target.config.vocab_size, spare, reads_ahead=not decoder.drafter.taps)

    def decode_guided(
        self,
        rows: Rows,
        seats: Seats,
        adapter: Adapter | bool,
        work: Work,
        min_gain: float,
        guide: Guide,
    ) -> tuple[Rows, Rounds]:
        """As `decode`, but it waits for the draft, to walk each row's grammar over it."""
        run, proposal, drafts = self.programs.run, None, None
        if work.shape:
            call = self._round(
                steps.draft, self._on(rows, seats), adapter, work, np.float32(min_gain), guide.opening
            )
            self._pools, rows, proposal = run(call)
            drafts = jax.device_get(proposal.tree)
        call = self._round(steps.settle, self._on(rows, seats), adapter, work, proposal, guide.steer(drafts))
        self._pools, rows, rounds = run(call)
        return rows, rounds

    def update(
        self, rows: Rows, seats: Seats, adapter: Adapter, lessons: Iterable[Lesson]
    ) -> tuple[Adapter, UpdateInfo]:
        """It leaves the rows as they are."""
        return self.programs.run(self._update(self._on(rows, seats), adapter, lessons))

    def fresh_adapter(self, size: int) -> Adapter:
        return self.programs.run(self._fresh_adapter(self.weights, size))

    def fresh_slots(self) -> Array:
        return self.programs.run(self._fresh_slots(self.weights))

    def take(self, rows: Rows, row: int) -> Rows:
        """It leaves the rows as they are."""
        return self.programs.run(self._take(rows, row))

    def put(self, rows: Rows, stripe: Rows, row: int) -> Rows:
        return self.programs.run(Call(steps.put, (rows, stripe, np.int32(row))))

    def copy(self, adapter: Adapter) -> Adapter:
        return self.programs.run(Call(steps.copy, (adapter,)))

    def _rehearse(self, prepare: Callable[[Call], Any], weights: Weights, form: Form, needs: Needs) -> None:
        """Makes each call once, on shapes. The quick ones come first, and compile as the rest are traced."""
        ((shards, *_), capacity, widths, *_), nothing = self.dimensions, np.zeros(0, np.int32)
        pools = prepare(self._empty_pools(weights))
        stripe, rows = (prepare(self._empty(weights, size)) for size in (shards, form.size))
        start = Start(np.zeros(capacity, np.int32), *np.zeros(2, np.int32), *np.zeros((2, shards), np.int32))
        start = start._replace(in_windows=(self.in_windows(np.zeros(shards, np.int32)),) * 2)
        prepare(Call(steps.begin, (pools, stripe, start)))
        prepare(Call(steps.put, (rows, stripe, np.int32(0))))
        for each in (rows, stripe):
            prepare(self._take(each, 0))
        fresh: Any = any(needs.adapted) and prepare(self._fresh_adapter(weights, form.size))
        if needs.trains and not self.adapts_by_row:
            prepare(Call(steps.copy, (fresh,)))

        def adapter(adapted: bool) -> Any:
            return adapted and (self.adapts_by_row or fresh)

        alone = (weights, pools, stripe, self.seats([None] * shards))
        for width, adapted in ((width, adapted) for width in widths for adapted in needs.adapted):
            prepare(self._prefill(alone, adapter(adapted), nothing, width))
            if self.lags and any(work.shape for work in needs.works):
                prepare(self._catch_up(alone, adapter(adapted), width))
        seats = self.seats([None] * form.size, form.filters)
        remembering = rows
        if self.decoder.memoriser and needs.works:
            slots = prepare(self._fresh_slots(weights))
            remembering = rows._replace(tables=Tables(slots, np.zeros(form.size, np.uint32)))
        # Under a grammar, a run of forced tokens takes a round with no draft.
        for work in dict.fromkeys(needs.works + (Work(None),) * (form.filters.guided and bool(needs.works))):
            on = (weights, pools, remembering, seats)
            if form.filters.guided:
                rounds = self._rehearse_guided(prepare, on, adapter(work.adapted), work, form.size)
            else:
                *_, rounds = prepare(
                    self._round(steps.decode, on, adapter(work.adapted), work, np.float32(0))
                )
            if needs.trains and work.adapted:
                lessons = [(rounds.examples, np.asarray(seats.occupied))] * self.decoder.stride
                prepare(self._update((weights, pools, rows, seats), fresh, lessons))

    def _rehearse_guided(
        self, prepare: Callable[[Call], Any], on: tuple[Any, ...], adapter: Any, work: Work, size: int
    ) -> Any:
        guide, proposal, drafts = self.guide([None] * size), None, None
        if work.shape:
            *_, proposal = prepare(self._round(steps.draft, on, adapter, work, np.float32(0), guide.opening))
            drafts = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), proposal.tree)
        return prepare(self._round(steps.settle, on, adapter, work, proposal, guide.steer(drafts)))[-1]

    def _made_pools(self) -> Pools:
        self._pools = self._pools or self.programs.run(self._empty_pools(self.weights))
        return self._pools

    def _on(self, rows: Rows, seats: Seats) -> tuple[Any, ...]:
        return (
            self.weights,
            self._made_pools(),
            rows,
            seats._replace(window_table=self.in_windows(seats.table)),
        )

    def _empty_pools(self, weights: Weights) -> Call:
        sizes = {"shards": self.dimensions.shards, "pages": self.pages + 1}
        sizes |= {"window_pages": self._window_pages + 1} if self._has_windows else {}
        return Call(steps.empty_pools, (weights,), {"decoder": self._decoder_with(False), **sizes})

    def _empty(self, weights: Weights, size: int) -> Call:
        sizes = {"size": size, "capacity": self.dimensions.capacity}
        return Call(
            steps.empty_rows, (weights,), {"decoder": self._decoder_with(self.adapts_by_row), **sizes}
        )

    def _take(self, rows: Rows, row: int) -> Call:
        return Call(steps.take, (rows, np.int32(row)), {"shards": self.dimensions.shards})

    def _prefill(self, on: tuple[Any, ...], adapter: Adapter | bool, tokens: np.ndarray, width: int) -> Call:
        adapter = adapter if self.decoder.drafter.taps else False
        decoder = dataclasses.replace(self._decoder_with(adapter), drafter=self._resting)
        piece = np.pad(tokens, (0, width - len(tokens))), np.int32(len(tokens))
        return Call(steps.prefill, (*on, _served(adapter), *piece), {"decoder": decoder})

    def _score(self, hidden: Any, tokens: np.ndarray) -> Call:
        padded = np.pad(tokens, (0, len(hidden) - len(tokens)), constant_values=NO_TOKEN)
        return Call(steps.score, (self.weights.target, hidden, padded), {"target": self.decoder.target})

    def _catch_up(self, on: tuple[Any, ...], adapter: Adapter | bool, width: int) -> Call:
        static = {"decoder": self._decoder_with(adapter), "width": width}
        return Call(steps.catch_up, (*on, _served(adapter)), static)

    def _round(self, step: Any, on: tuple[Any, ...], adapter: Adapter | bool, work: Work, *rest: Any) -> Call:
        changes: dict[str, Any] = {"shape": work.shape} if work.shape else {"drafter": self._resting}
        decoder = dataclasses.replace(self._decoder_with(adapter), stride=1, **changes)
        return Call(step, (*on, _served(adapter), *rest), {"decoder": decoder})

    def _update(self, on: tuple[Any, ...], adapter: Adapter, lessons: Iterable[Lesson]) -> Call:
        (*held, rows, seats), (rounds, current) = on, zip(*lessons, strict=True)
        on = (*held, rows._replace(adapter=None), seats._replace(sampling=None))
        return Call(steps.update, (*on, adapter, rounds, np.stack(current)), {"decoder": self.decoder})

    def _fresh_adapter(self, weights: Weights, size: int) -> Call:
        static = {"learner": self.decoder.learner, "batch": size if self.adapts_by_row else 1}
        return Call(fresh_adapter, (weights,), static)

    def _fresh_slots(self, weights: Weights) -> Call:
        return Call(steps.fresh_slots, (weights,), {"decoder": self._decoder_with(False)})

    @property
    def _resting(self) -> NoDrafter:
        return NoDrafter(self.decoder.drafter if self.decoder.drafter.taps else None)

    def _decoder_with(self, adapter: Adapter | bool) -> Decoder:
        return self.decoder if adapter else dataclasses.replace(self.decoder, learner=None)


def _served(adapter: Adapter | bool) -> Tensors | None:
    return adapter.served if isinstance(adapter, Adapter) else None
