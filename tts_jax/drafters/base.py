"""The protocol between the engine and a drafter."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from tts_jax.errors import InputError
from tts_jax.models.language_model import Tensors
from tts_jax.transcript import Transcript
from tts_jax.tree import Tree


class Weights(NamedTuple):
    """Everything that decoding reads and never changes.

    Attributes:
        target: The target's tensors, which a drafter may borrow.
        drafter: The drafter's tensors, if it has any.
        adapter: Trained parameters for the learner to start from, in place of fresh ones.
    """

    target: Tensors
    drafter: Tensors | None = None
    adapter: Tensors | None = None

    @property
    def drafter_tensors(self) -> Tensors:
        if self.drafter is None:
            raise InputError("this drafter needs its tensors in Weights.drafter")
        return self.drafter


class Observation(NamedTuple):
    """The target has just read `counts` more tokens, from position `starts`."""

    features: Float[Array, "B W F"]
    starts: Int[Array, " B"]
    counts: Int[Array, " B"]


class Drawn(NamedTuple):
    """The next token of each draft.

    Attributes:
        tokens: The tokens drawn.
        probs: The distributions that they came from, over the target's vocabulary.
        logits: The drafter's logits over that vocabulary, before any sampling setting.
    """

    tokens: Int[Array, "B K"]
    probs: Float[Array, "B K V"]
    logits: Float[Array, "B K V"]


Draw = Callable[[Float[Array, "B K V"], Int[Array, "B K L"], Int[Array, ""]], Drawn]
"""Samples token `depth` of each draft from (logits, the drafts so far, depth)."""


class Order(NamedTuple):
    """What the engine asks of a drafter: `drafts` drafts of `length` tokens for the `live` rows."""

    drafts: int
    length: int
    vocabulary: int
    live: Bool[Array, " B"]
    draw: Draw


class Proposal(NamedTuple):
    """A drafter's answer. Entry j of `probs` and `logits` is what node j + 1 was drawn from.

    Attributes:
        tree: The candidates.
        probs: For the rule. Only an independent tree needs them.
        logits: For the learner. Only a trainable drafter needs them.
        record: Whatever `replay` needs to compute `logits` again, with rows on the leading axis.
    """

    tree: Tree
    probs: Float[Array, "B N-1 V"] | None = None
    logits: Float[Array, "B N-1 V"] | None = None
    record: Any = None


class Drafter(abc.ABC):
    """A hashable description of a drafter. One with no state need only define `propose`.

    State is a pytree with rows on the leading axis of every array.
    """

    @property
    def taps(self) -> tuple[int, ...]:
        """After how many of the target's layers the features of an `Observation` are taken."""
        return ()

    def empty(self, weights: Weights, batch: int, capacity: int) -> Any:
        return None

    def grow(self, state: Any, capacity: int) -> Any:
        return state

    def observe(
        self, weights: Weights, state: Any, transcript: Transcript, seen: Observation
    ) -> Any:
        """Catches up with a transcript that has gained at most W tokens."""
        return state

    @abc.abstractmethod
    def propose(
        self, weights: Weights, state: Any, transcript: Transcript, order: Order
    ) -> tuple[Any, Proposal]:
        """Continues the transcript, whose last token is the root of the tree."""


class TrainableDrafter(Drafter):
    """A drafter that a learner can improve."""

    @property
    @abc.abstractmethod
    def depth_decay(self) -> float:
        """The loss of a draft's token k, from 0, is weighted by `depth_decay ** k`."""

    @abc.abstractmethod
    def replay(self, weights: Weights, state: Any, records: Any) -> Float[Array, "B S N-1 V"]:
        """The logits of S proposals under `weights`, from their records stacked on axis 1."""
