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


class Shape(NamedTuple):
    """The size of a round.

    Attributes:
        drafts: K.
        length: L.
        nodes: The most drafted tokens that the target reads. Drafts share the nodes of a common
            prefix, so with fewer than K·L the tree is long on easy text and wide on hard text.
        min_gain: Drafting ends once another step promises fewer accepted tokens than this. That
            saves time on a CPU; on an accelerator, a loop of unknown length stalls the host.
    """

    drafts: int
    length: int
    nodes: int
    min_gain: float = 0.0


class Drawn(NamedTuple):
    """The next token of each draft.

    Attributes:
        tokens: The tokens drawn.
        probs: The distributions that they came from, over the target's vocabulary.
        logits: The drafter's logits over that vocabulary, before any sampling setting.
        promise: A guess at the chance that the target accepts each token.
    """

    tokens: Int[Array, "B K"]
    probs: Float[Array, "B K V"]
    logits: Float[Array, "B K V"]
    promise: Float[Array, "B K"]


Draw = Callable[[Float[Array, "B K V"], Int[Array, "B K L"], Int[Array, ""]], Drawn]
"""Samples token `depth` of each draft from (logits, the drafts so far, depth)."""


class Order(NamedTuple):
    """What the engine asks of a drafter: a tree of this shape for each `live` row."""

    shape: Shape
    vocabulary: int
    live: Bool[Array, " B"]
    draw: Draw


class Proposal(NamedTuple):
    """A drafter's answer.

    Attributes:
        tree: The candidates.
        probs: What each node's children were drawn from. Only independent drafts need them.
        logits: The same before any sampling setting. Only a trainable drafter needs them.
        record: Whatever `replay` needs to compute `logits` again, with rows on the leading axis.
    """

    tree: Tree
    probs: Float[Array, "B N V"] | None = None
    logits: Float[Array, "B N V"] | None = None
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

    def observe(self, weights: Weights, state: Any, transcript: Transcript, seen: Observation) -> Any:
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
    def replay(self, weights: Weights, state: Any, records: Any) -> Float[Array, "B S N V"]:
        """The logits of S proposals under `weights`, from their records stacked on axis 1."""
