"""The protocol between the engine and a drafter."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tts_jax.core.sampling import Distribution
from tts_jax.core.transcript import Transcript
from tts_jax.core.tree import Tree
from tts_jax.drafters.tables import Tables
from tts_jax.errors import InputError
from tts_jax.models.network import Tensors
from tts_jax.models.packing import Packing


class Weights(NamedTuple):
    """Everything that decoding reads and never changes.

    Attributes:
        target: The target's tensors, which a drafter may borrow.
        drafter: The drafter's tensors, if it has any.
        adapter: Trained parameters for the learner to start from, in place of fresh ones. For the
            memory, it has the "slots" of its tables.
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
        shortlist: Tokens are drafted from among the drafter's this many likeliest; 0 is all of them.
            Drawing and verifying then need few passes over the vocabulary.
    """

    drafts: int
    length: int
    nodes: int
    min_gain: float = 0.0
    shortlist: int = 0


class Samples(NamedTuple):
    """One independent token after each path, and a guess at the chance that the target accepts it."""

    tokens: Int[Array, "B K"]
    promise: Float[Array, "B K"]
    distribution: Distribution


class Drawn(NamedTuple):
    """What may follow each of K paths.

    Attributes:
        logits: The drafter's, over the target's vocabulary, before any sampling setting.
        best: The tokens that the target is likeliest to pick itself, in order.
        best_promise: A guess at the chance that it picks each.
        samples: None if no row drafts independently.
    """

    logits: Float[Array, "B K V"]
    best: Int[Array, "B K K"]
    best_promise: Float[Array, "B K K"]
    samples: Samples | None


Draw = Callable[[Float[Array, "B P V"], Int[Array, "B P L"], Int[Array, "B K"], Int[Array, "*P"]], Drawn]
"""Takes the logits after each of P paths, the paths, the one that each draw continues, and their length.

The rules need equal paths to have equal distributions, so the copies of a path all name the first.
"""


def over(vocabulary: int, logits: Float[Array, "... W"]) -> Float[Array, "... V"]:
    """A drafter's logits over the target's vocabulary, which may be larger or smaller than its own."""
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, max(vocabulary - logits.shape[-1], 0))]
    return jnp.pad(logits[..., :vocabulary], padding, constant_values=-jnp.inf)


class DraftRequest(NamedTuple):
    """What the engine asks of a drafter: a tree of this shape for each `live` row.

    Attributes:
        min_gain: The shape's, as data.
        sampled: The rows that need independent drafts; the others want the likeliest paths.
            None if it is known at compile time that none does.
        tables: What the target has said so far, if the decoder keeps that.
    """

    shape: Shape
    vocabulary: int
    min_gain: Float[ArrayLike, ""]
    live: Bool[Array, " B"]
    sampled: Bool[Array, " B"] | None
    draw: Draw
    tables: Tables | None = None


class Proposal(NamedTuple):
    """A drafter's answer.

    Attributes:
        tree: The candidates.
        distribution: What each node's children were drawn from. Without it, the tree counts as guesses.
        logits: The same before any sampling setting. Only a trainable drafter needs them.
        record: Whatever `replay` needs to compute `logits` again, with rows on the leading axis.
        passes: How many times the drafter ran, where that varies from round to round.
        cells: Each node's place among the K lanes of each level, if it grew in them.
        scratch: Whatever `keep` needs of the drafter's passes.
    """

    tree: Tree
    distribution: Distribution | None = None
    logits: Float[Array, "B N V"] | None = None
    record: Any = None
    passes: Int[ArrayLike, ""] = 0
    cells: Int[Array, "B N"] | None = None
    scratch: Any = None


class Drafter(abc.ABC):
    """A hashable description of a drafter. One with no state need only define `propose`.

    State is a pytree with rows on the leading axis of every array, except as `Cache` says.
    """

    @property
    def taps(self) -> tuple[int, ...]:
        """After how many of the target's layers the features of an `Observation` are taken."""
        return ()

    @property
    def longest_draft(self) -> int | None:
        return None

    @property
    def free_length(self) -> int:
        """How long a draft can be for little more than the cost of one token."""
        return 1

    def empty(self, weights: Weights, batch: int, capacity: int) -> Any:
        return None

    def grow(self, state: Any, capacity: int) -> Any:
        return state

    def rewind(self, state: Any, lengths: Int[Array, " B"]) -> Any:
        """Forgets what follows the first `lengths` tokens. It observes one more before it proposes."""
        return state

    def observe(self, weights: Weights, state: Any, transcript: Transcript, seen: Observation) -> Any:
        """Reads up to W more tokens of the transcript. A drafter with no taps may be further behind."""
        return state

    def keep(
        self, state: Any, seen: Observation, proposal: Proposal, path: Int[Array, "B L+1"]
    ) -> tuple[Any, Observation]:
        """Keeps what it read of the accepted path while drafting, and says what is left to observe."""
        return state, seen

    @abc.abstractmethod
    def propose(
        self, weights: Weights, state: Any, transcript: Transcript, request: DraftRequest
    ) -> tuple[Any, Proposal]:
        """Continues the transcript, whose last token is the root of the tree."""


class TrainableDrafter(Drafter):
    """A drafter that a learner can improve."""

    @property
    def packing(self) -> Packing:
        """How its tensors are stacked and fused. Only LoRA and saved adapters need to know."""
        return Packing(1, (1, 1, 1))

    @property
    def depth_decay(self) -> float:
        """The loss of a draft's token k, from 0, is weighted by `depth_decay ** k`."""
        return 0.8

    @abc.abstractmethod
    def replay(self, weights: Weights, state: Any, records: Any) -> Float[Array, "B S N V"]:
        """The logits of S proposals under `weights`, from their records stacked on axis 1."""
