"""A target, a drafter, a rule and a learner, composed into `init` and `step`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray

from tts_jax.adapt.learner import Adapter, Examples, Learner, UpdateInfo, fresh_adapter
from tts_jax.core.rows import gather_rows, resized, where_rows
from tts_jax.core.sampling import Sampling
from tts_jax.core.steering import Opening, Steering
from tts_jax.core.transcript import Transcript
from tts_jax.core.tree import NO_TOKEN, Tree
from tts_jax.decoding import joining
from tts_jax.decoding.acceptance import accept
from tts_jax.decoding.draw import draw
from tts_jax.decoding.state import Judgement, RoundInfo, Rounds, Scores, State, Status, StepInfo
from tts_jax.drafters.base import (
    Drafter,
    DraftRequest,
    Observation,
    Proposal,
    Shape,
    TrainableDrafter,
    Weights,
)
from tts_jax.drafters.memory import Memoriser, MemoryDrafter
from tts_jax.drafters.none import NoDrafter
from tts_jax.drafters.tables import Tables
from tts_jax.errors import InputError
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache, Recurrence
from tts_jax.models.language_model import LanguageModel
from tts_jax.verify import AnyRule, Coupled, RuleWithMemory

_PREFILL_CHUNK = 256
_DEFAULT_ROOM = 1024


def _jitted[Method: Callable[..., Any]](method: Method) -> Method:
    """Compiles a method for each decoder, and for each `capacity` or `width` that it takes."""
    static = ("self", *{"capacity", "width"} & method.__annotations__.keys())
    return cast(Method, jax.jit(method, static_argnames=static))


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Speculative decoding as pure, jitted functions. No method donates or changes its arguments."""

    target: LanguageModel
    drafter: Drafter
    rule: AnyRule
    learner: Learner | None
    shape: Shape
    stride: int
    memoriser: Memoriser | None = None

    def __post_init__(self) -> None:
        if self.learner and isinstance(self.drafter, TrainableDrafter):
            object.__setattr__(self, "learner", self.learner.for_drafter(self.drafter))

    @property
    def adapts(self) -> bool:
        return self.learner is not None and self.learner.optimizer is not None

    @property
    def joins(self) -> bool:
        """Whether `rounds` lets the memory draft in the drafter's place, where it is confident."""
        return self.memoriser is not None and not isinstance(self.drafter, MemoryDrafter | NoDrafter)

    def init(
        self,
        weights: Weights,
        key: PRNGKeyArray,
        tokens: Int[ArrayLike, "B P"],
        lengths: Int[ArrayLike, " B"],
        sampling: Sampling,
        *,
        capacity: int | None = None,
        adapter: Adapter | None = None,
        tables: Tables | None = None,
    ) -> State:
        """Reads the prompts. A row with an unknown id, or a length outside 0 to P, is `FAILED`.

        Args:
            weights: The target's and the drafter's.
            key: One key, or one for each row.
            tokens: The prompts, padded on the right with anything.
            lengths: Their lengths. A row of length 0 stays idle.
            sampling: Settings for all rows, or for each.
            capacity: Room for a prompt and its output; P + 1024 unless given.
            adapter: The adapter of an earlier state, to go on training it.
            tables: Those of an earlier state, for the memory to go on with.
        """
        tokens, lengths = _as_int32(tokens), _as_int32(lengths)
        batch, width = tokens.shape
        keys = _row_keys(key, batch)
        if self.learner and adapter is None:
            # So that a first call and one that carries an adapter on share their programs.
            adapter = fresh_adapter(weights, learner=self.learner, batch=batch)
        self._require_exact(capacity := capacity or width + _DEFAULT_ROOM)
        state = self.empty(weights, keys, sampling, capacity, adapter, tables.slots if tables else None)
        return self._prefill(weights, state, tokens, lengths)

    @_jitted
    def step(self, weights: Weights, state: State) -> tuple[State, StepInfo]:
        """Runs one period: S rounds of drafting and verifying, then one update."""
        state, (rounds, *_, examples) = self.rounds(weights, state)
        if examples is None:
            return state, StepInfo(rounds, None)
        state, update = self.update(weights, state, examples)
        return state, StepInfo(rounds, update)

    @_jitted
    def rounds(
        self, weights: Weights, state: State, min_gain: Float[ArrayLike, ""] | None = None
    ) -> tuple[State, Rounds]:
        """Runs S rounds, with no update."""

        def one_round(state: State, _: None) -> tuple[State, Rounds]:
            if not self.joins:
                return self.settle(weights, *self.draft(weights, state, min_gain))
            recalled, chosen = joining.offer(state.transcript, self._request(state, min_gain))
            state, proposal = self._propose(weights, state, self._request(state, min_gain, drafts=~chosen))
            return self.settle(weights, state, proposal, joining.joined(proposal.tree, recalled, chosen))

        return jax.lax.scan(one_round, state, length=self.stride)

    @_jitted
    def draft(
        self,
        weights: Weights,
        state: State,
        min_gain: Float[ArrayLike, ""] | None = None,
        opening: Opening | None = None,
    ) -> tuple[State, Proposal]:
        """Asks the drafter for a tree. `min_gain` replaces the shape's, if the shape has one."""
        committed = state.transcript
        if opening and (forced := jnp.asarray(opening.forced)).size:
            # The drafter reads them in one pass, ahead of the target.
            counts = (forced != NO_TOKEN).sum(-1)
            seen = Observation(jnp.zeros((*forced.shape, 0)), state.cache.lengths, counts)
            state = self._observe(weights, state._replace(transcript=committed.append(forced, counts)), seen)
        request = self._request(state, min_gain, opening.drafts if opening else True, opening)
        state, proposal = self._propose(weights, state, request)
        return state._replace(transcript=committed), proposal

    @_jitted
    def verify(
        self, weights: Weights, state: State, proposal: Proposal
    ) -> tuple[State, RoundInfo, Examples | None]:
        """Scores the tree in one pass of the target, and commits the path that the rule accepts."""
        state, outcome = self.settle(weights, state, proposal)
        return state, outcome.info, outcome.examples

    @_jitted
    def settle(
        self, weights: Weights, state: State, proposal: Proposal, steering: Steering | None = None
    ) -> tuple[State, Rounds]:
        """As `verify`, under any grammars, and with all that the scheduler needs to know of the round."""
        checked = _steered(proposal, steering.tree) if steering else proposal
        scores = self.score(weights, state, checked)
        judgement = self.judge(state, checked, scores, steering)
        state, examples = self.commit(weights, state, proposal, scores, judgement, steering)
        passes, drafted = jnp.int32(proposal.passes), checked.tree.valid.sum(-1) - 1
        return state, Rounds(judgement.info, passes, drafted, judgement.likeliest, examples)

    @_jitted
    def score(self, weights: Weights, state: State, proposal: Proposal) -> Scores:
        target = self.target.bind(weights.target)
        block = Block.from_tree(proposal.tree, state.cache, state.live)
        reading = target.read(block, state.cache, self.drafter.taps)
        return Scores(reading, target.logits(reading.hidden))

    @_jitted
    def judge(
        self,
        state: State,
        proposal: Proposal,
        scores: Scores,
        steering: Steering | None = None,
    ) -> Judgement:
        return accept(self.rule, _round_keys(state)[:, 1], state, proposal, scores.logits, steering)

    @_jitted
    def commit(
        self,
        weights: Weights,
        state: State,
        proposal: Proposal,
        scores: Scores,
        judgement: Judgement,
        steering: Steering | None = None,
    ) -> tuple[State, Examples | None]:
        (reading, logits), (path, info, memory, _) = scores, judgement
        examples = self._examples(proposal, logits, path, state.live, steering) if self.adapts else None
        seen = Observation(gather_rows(reading.features, path), state.cache.lengths, info.counts)
        # The drafter has not read the tokens that others put in, so it then observes the whole path.
        drafter = state.drafter
        if not steering:
            drafter, seen = self.drafter.keep(drafter, seen, proposal, path)
        elif steering.guessed is not None:
            own = seen._replace(counts=jnp.where(steering.guessed, 0, seen.counts))
            drafter, _ = self.drafter.keep(drafter, own, proposal, path[:, : proposal.tree.depth + 1])
        state = state._replace(
            tables=self._memorised(state, steering.tree if steering else proposal.tree, logits, path),
            drafter=drafter,
            status=info.status,
            transcript=state.transcript.append(info.tokens, info.counts),
            cache=state.cache.commit(reading.entries, path, info.counts),
            rule=memory,
        )
        # A memory runs ahead of a row that was cut short. To end there and start afresh is exact.
        state = self._forget(state, ~state.live)
        return self._observe(weights, state, seen), examples

    @_jitted
    def update(self, weights: Weights, state: State, examples: Examples) -> tuple[State, UpdateInfo]:
        """Trains the drafter on the examples of any number of rounds, stacked on a leading axis."""
        assert self.learner is not None, "only a decoder with a learner updates"
        assert state.adapter is not None
        adapter, info = self.learner.update(
            state.adapter,
            weights,
            examples,
            replay=lambda adapted, records: self._student.replay(adapted, state.drafter, records),
        )
        return state._replace(adapter=adapter), info

    @_jitted
    def empty(
        self,
        weights: Weights,
        keys: Key[Array, " B"],
        sampling: Sampling,
        capacity: int,
        adapter: Adapter | None = None,
        slots: Array | None = None,
    ) -> State:
        """Idle rows, ready for `extend`. Only scope "run" carries `adapter` on. `slots` are the memory's."""
        batch = len(keys)
        if self.learner and (adapter is None or self.learner.scope == "request"):
            adapter = self.learner.init(weights, batch)
        return State(
            keys=keys,
            sampling=sampling.per_row(batch),
            status=jnp.full(batch, Status.IDLE, jnp.int32),
            transcript=Transcript.empty(batch, capacity),
            cache=self.target.empty_cache(weights.target, batch, capacity),
            drafter=self.drafter.empty(weights, batch, capacity),
            adapter=adapter,
            rule=self._blank_memory(batch),
            tables=Tables(self.fresh_slots(weights) if slots is None else slots, self.memoriser.scopes(keys))
            if self.memoriser
            else None,
        )

    def fresh_slots(self, weights: Weights) -> Array:
        """What the memory starts from."""
        loaded = weights.adapter if isinstance(self.drafter, MemoryDrafter) else None
        return jnp.copy(loaded["slots"]) if loaded else Tables.blank_slots()

    @_jitted
    def extend(
        self, weights: Weights, state: State, tokens: Int[Array, "B W"], counts: Int[Array, " B"]
    ) -> State:
        """Adds the first `counts` tokens to each row's prompt, and sets those rows running.

        A row fails if they do not fit, or if one of them is outside the target's vocabulary.
        """
        return self.read(weights, state, tokens, counts)[0]

    @_jitted
    def read(
        self, weights: Weights, state: State, tokens: Int[Array, "B W"], counts: Int[Array, " B"]
    ) -> tuple[State, Float[Array, "B W H"]]:
        """As `extend`, and gives the hidden states of the tokens that entered the cache."""
        known = (tokens >= 0) & (tokens < self.target.config.vocab_size)
        readable = jnp.where(known, tokens.shape[1], jnp.arange(tokens.shape[1])).min(-1)
        fits = (counts <= readable) & (state.transcript.lengths + counts <= state.transcript.capacity)
        fed = (counts > 0) & (state.status != Status.FAILED)
        transcript = state.transcript.append(tokens, jnp.where(fed & fits, counts, 0))
        prompt_lengths = jnp.where(fed, transcript.lengths, transcript.prompt_lengths)

        cache = state.cache
        unread = jnp.maximum(transcript.lengths - 1, 0) - cache.lengths
        block = Block.from_text(transcript.window(cache.lengths, tokens.shape[1]), cache, unread)
        reading = self.target.bind(weights.target).read(block, cache, self.drafter.taps)
        state = state._replace(
            status=jnp.where(fed, jnp.where(fits, Status.RUNNING, Status.FAILED), state.status),
            transcript=transcript._replace(prompt_lengths=prompt_lengths),
            cache=cache.append(reading.entries, unread),
        )
        state = self._forget(state, fed)
        seen = Observation(reading.features, cache.lengths, unread)
        return self._observe(weights, state, seen), reading.hidden

    @_jitted
    def catch_up(self, weights: Weights, state: State, width: int) -> State:
        """Has a drafter with no taps read up to `width` of the tokens that were decoded without it."""
        nothing = jnp.zeros((len(state.keys), width, 0))
        return self._observe(weights, state, Observation(nothing, state.cache.lengths, 0 * state.status))

    @_jitted
    def reset(
        self,
        weights: Weights,
        state: State,
        rows: Bool[Array, " B"],
        keys: Key[Array, " B"],
        sampling: Sampling,
    ) -> State:
        """Empties the chosen rows for new prompts, with their entries of `keys` and `sampling`."""
        blank = self.empty(weights, keys, sampling, state.transcript.capacity, state.adapter)

        def emptying(new: Any, old: Any) -> Any:
            if isinstance(old, Cache):
                return old.rewind(jnp.where(rows, 0, old.lengths), old.recurrences)
            return where_rows(rows, new, old)

        empty = functools.partial(jax.tree.map, emptying, is_leaf=lambda x: isinstance(x, Cache))
        shared: dict[str, Any] = (
            {} if self.learner and self.learner.scope == "request" else {"adapter": state.adapter}
        )
        if state.tables and blank.tables:
            shared["tables"] = state.tables._replace(
                scopes=jnp.where(rows, blank.tables.scopes, state.tables.scopes)
            )
        apart: dict[str, Any] = dict.fromkeys(shared)
        return empty(blank._replace(**apart), state._replace(**apart))._replace(**shared)

    @_jitted
    def grow(self, state: State, capacity: int) -> State:
        """Moves to buffers of another size. A row that smaller ones cannot hold must have ended."""
        self._require_exact(capacity)
        tokens, lengths, prompt_lengths = state.transcript
        lengths = jnp.minimum(lengths, capacity)
        return state._replace(
            transcript=Transcript(resized(tokens, capacity, axis=1), lengths, prompt_lengths),
            cache=state.cache.resize(capacity),
            drafter=self.drafter.grow(state.drafter, capacity),
        )

    @_jitted
    def rewind(self, state: State, lengths: Int[Array, " B"], recurrences: dict[int, Recurrence]) -> State:
        """Keeps the first `lengths` tokens of each row, which is idle until `extend` adds to them.

        Recurrent layers cannot go back, so `recurrences` must be `state.cache.recurrences` as they
        were at that length, unless it is 0.
        """
        return state._replace(
            status=jnp.full_like(state.status, Status.IDLE),
            transcript=Transcript(state.transcript.tokens, lengths, lengths),
            cache=state.cache.rewind(lengths - 1, recurrences),
            drafter=self.drafter.rewind(state.drafter, lengths),
        )

    @_jitted
    def _prefill(
        self, weights: Weights, state: State, tokens: Int[Array, "B P"], lengths: Int[Array, " B"]
    ) -> State:
        chunk = min(tokens.shape[1], _PREFILL_CHUNK)
        bad = (lengths < 0) | (lengths > tokens.shape[1])
        state = state._replace(status=jnp.where(bad, Status.FAILED, state.status))

        def read_chunk(state: State, start: Array) -> tuple[State, None]:
            piece = jnp.take(tokens, start + jnp.arange(chunk), axis=1, mode="clip")
            return self.extend(weights, state, piece, jnp.clip(lengths - start, 0, chunk)), None

        return jax.lax.scan(read_chunk, state, jnp.arange(0, tokens.shape[1], chunk))[0]

    @property
    def _student(self) -> TrainableDrafter:
        assert isinstance(self.drafter, TrainableDrafter)
        return self.drafter

    def _request(
        self,
        state: State,
        min_gain: Float[ArrayLike, ""] | None,
        drafts: Bool[ArrayLike, " #B"] = True,
        opening: Opening | None = None,
    ) -> DraftRequest:
        independent, vocabulary = not isinstance(self.rule, Coupled), self.target.config.vocab_size
        keys = _round_keys(state)[:, 0] if independent else None
        return DraftRequest(
            shape=self.shape,
            vocabulary=vocabulary,
            min_gain=self.shape.min_gain if min_gain is None else min_gain,
            live=state.live & drafts,
            sampled=~state.sampling.is_matched if independent else None,
            draw=functools.partial(draw, state, keys, vocabulary, self.shape, opening),
            tables=state.tables,
        )

    def _propose(self, weights: Weights, state: State, request: DraftRequest) -> tuple[State, Proposal]:
        adapted = self._adapted(weights, state)
        drafter, proposal = self.drafter.propose(adapted, state.drafter, state.transcript, request)
        return state._replace(drafter=drafter), proposal

    def _memorised(
        self, state: State, tree: Tree, logits: Float[Array, "B N V"], path: Int[Array, "B L+1"]
    ) -> Tables | None:
        if not (self.memoriser and self.memoriser.learns and state.tables):
            return state.tables
        temperature = jnp.asarray(state.sampling.temperature)
        return self.memoriser.learn(
            state.tables, state.transcript, tree, logits, path, temperature, state.live
        )

    def _require_exact(self, capacity: int) -> None:
        """Past its switch, LongRoPE would turn every earlier position differently."""
        config = self.target.config
        if config.rope_parameters.rope_type == "longrope" and capacity > config.context_length:
            raise InputError(
                f"with LongRoPE the capacity can be at most {config.context_length}, not {capacity}"
            )

    def _examples(
        self,
        proposal: Proposal,
        logits: Float[Array, "B N V"],
        path: Int[Array, "B L+1"],
        live: Bool[Array, " B"],
        steering: Steering | None,
    ) -> Examples:
        """The drafter learns the target's logits before any grammar, at its nodes that were checked."""
        assert self.learner is not None
        decay = self._student.depth_decay
        if not steering:
            return self.learner.examples(proposal, logits, path, live, decay)
        places, checked = steering.places(proposal.tree.tokens.shape[1])
        path = gather_rows(jnp.asarray(steering.origins), path)
        examples = self.learner.examples(proposal, gather_rows(logits, places), path, live, decay)
        return examples._replace(importance=examples.importance * checked)

    def _blank_memory(self, batch: int) -> Any:
        blank = self.rule.blank(self.shape.length) if isinstance(self.rule, RuleWithMemory) else None
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, *x.shape)), blank)

    def _forget(self, state: State, rows: Bool[Array, " B"]) -> State:
        return state._replace(rule=where_rows(rows, self._blank_memory(len(rows)), state.rule))

    def _adapted(self, weights: Weights, state: State) -> Weights:
        if self.learner and state.adapter:
            return self.learner.attach(weights, state.adapter.served)
        return weights

    def _observe(self, weights: Weights, state: State, seen: Observation) -> State:
        adapted = self._adapted(weights, state)
        return state._replace(drafter=self.drafter.observe(adapted, state.drafter, state.transcript, seen))


def _steered(proposal: Proposal, tree: Tree) -> Proposal:
    """For the rule. A row with no grammar has its drafts where they were, and then padding."""
    padding = ((0, 0), (0, tree.tokens.shape[1] - proposal.tree.tokens.shape[1]), (0, 0))
    distribution = jax.tree.map(lambda x: jnp.pad(x, padding, mode="edge"), proposal.distribution)
    routes = jax.tree.map(lambda x: resized(x, tree.depth + 1, axis=2), proposal.tree.routes)
    return Proposal(dataclasses.replace(tree, routes=routes), distribution)


def _as_int32(values: ArrayLike) -> Array:
    """A plain cast would wrap a 64-bit value of NumPy's round, perhaps to a good one."""
    if not any(isinstance(each, jax.Array) for each in jax.tree.leaves(values)):
        values = np.clip(np.asarray(values, np.int64), -1, 2**31 - 1)
    return jnp.asarray(values, jnp.int32)


def _row_keys(key: PRNGKeyArray, batch: int) -> Key[Array, " B"]:
    key = jax.random.wrap_key_data(key) if key.dtype == jnp.uint32 else key
    return key if key.ndim else jax.random.split(key, batch)


def _round_keys(state: State) -> Key[Array, "B 2"]:
    """Keys for drafting and verifying. Every round lengthens its row, so none is used twice."""
    return jax.vmap(lambda key, length: jax.random.split(jax.random.fold_in(key, length)))(
        state.keys, state.transcript.lengths
    )
