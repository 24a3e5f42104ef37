"""What decoding carries from one round to the next, and what it reports."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from tts_jax.adapt.learner import Adapter, Examples, UpdateInfo
from tts_jax.core.sampling import Sampling
from tts_jax.core.transcript import Transcript
from tts_jax.decoding.logprobs import Likeliest
from tts_jax.drafters.tables import Tables
from tts_jax.models.cache import Cache
from tts_jax.models.transformer import Reading


class Status(enum.IntEnum):
    """Where a row stands. Only a running row commits tokens or trains the drafter."""

    IDLE = 0
    RUNNING = 1
    STOPPED = 2
    """It produced an end token."""
    CAPPED = 3
    """It produced `max_tokens` tokens."""
    FAILED = 4
    """The target's logits were not finite, or the prompt did not fit in the cache."""


class State(NamedTuple):
    """Shapes depend on the batch and the capacity, never on K, L or S, unless the rule has a memory.

    The cache holds all of the transcript but its last token, which is the next round's root.
    """

    keys: Key[Array, " B"]
    sampling: Sampling
    status: Int[Array, " B"]
    transcript: Transcript
    cache: Cache
    drafter: Any
    adapter: Adapter | None
    rule: Any = None
    tables: Tables | None = None

    @property
    def live(self) -> Bool[Array, " B"]:
        """The rows that can commit a token. A running row whose cache is full waits for `grow`."""
        return (self.status == Status.RUNNING) & (self.transcript.lengths < self.transcript.capacity)

    @property
    def tokens_left(self) -> Int[Array, " B"]:
        generated = self.transcript.lengths - self.transcript.prompt_lengths
        return jnp.maximum(self.sampling.max_tokens - generated, 0)


class RoundInfo(NamedTuple):
    """The first `counts` tokens of each row were committed.

    `logprobs` are the target's own, before temperature, filters and penalties.
    """

    tokens: Int[Array, "*S B L+1"]
    logprobs: Float[Array, "*S B L+1"]
    counts: Int[Array, "*S B"]
    status: Int[Array, "*S B"]


class Scores(NamedTuple):
    """The target's pass over a tree."""

    reading: Reading
    logits: Float[Array, "B N V"]


class Judgement(NamedTuple):
    """The accepted path from the root, the token after each of its nodes, and the rule's memory.

    `likeliest` is None unless the sampling settings ask for it.
    """

    path: Int[Array, "B L+1"]
    info: RoundInfo
    memory: Any
    likeliest: Likeliest | None = None


class Rounds(NamedTuple):
    """S rounds, stacked on the leading axis, with what the planner and the learner need of them."""

    info: RoundInfo
    drafter_passes: Int[Array, " S"]
    drafted_tokens: Int[Array, "S B"]
    likeliest: Likeliest | None
    examples: Examples | None


class StepInfo(NamedTuple):
    """S rounds, stacked on the leading axis, and the update that followed them, if any."""

    rounds: RoundInfo
    update: UpdateInfo | None
