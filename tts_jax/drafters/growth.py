"""K drafts growing token by token, and when each of them ends."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tts_jax.drafters.base import Order, Proposal
from tts_jax.sampling import NO_TOKEN
from tts_jax.tree import Tree, first_copies


class Drafts(NamedTuple):
    """Drafts that have been drawn as far as `depth`.

    Attributes:
        growing: The drafts that will get another token.
        promise: A guess at the chance that each draft is accepted as far as it goes.
        spare_nodes: How many more distinct tokens each row's tree can take.
    """

    depth: Int[Array, ""]
    tokens: Int[Array, "B K L"]
    probs: Float[Array, "B K L V"]
    logits: Float[Array, "B K L V"]
    growing: Bool[Array, "B K"]
    promise: Float[Array, "B K"]
    spare_nodes: Int[Array, " B"]

    @classmethod
    def start(cls, order: Order) -> Self:
        batch, shape = len(order.live), order.shape
        tokens = jnp.full((batch, shape.drafts, shape.length), NO_TOKEN, jnp.int32)
        blank = jnp.zeros((*tokens.shape, order.vocabulary))
        growing = order.live[:, None] & (jnp.arange(shape.drafts) < shape.nodes)
        spare_nodes = jnp.full(batch, shape.nodes, jnp.int32)
        return cls(jnp.int32(0), tokens, blank, blank, growing, jnp.ones(growing.shape), spare_nodes)

    def extend(self, logits: Float[Array, "B K V"], order: Order) -> Self:
        """Draws the next token of each growing draft, and decides which go on.

        The rules stay exact because a draft ends before its next token is drawn, never after.
        """
        drawn = order.draw(logits, self.tokens, self.depth)
        tokens = self.tokens.at[:, :, self.depth].set(jnp.where(self.growing, drawn.tokens, NO_TOKEN))
        promise = jnp.where(self.growing, self.promise * drawn.promise, 0)
        distinct = self.growing & (first_copies(tokens) == jnp.arange(order.shape.drafts))
        spare_nodes = self.spare_nodes - distinct.sum(-1)

        # Each draft that goes on may need a node of its own, so the most promising go first.
        places = jnp.argsort(jnp.argsort(-promise))
        growing = self.growing & (places < spare_nodes[:, None]) & (self.depth + 1 < order.shape.length)
        if min_gain := order.shape.min_gain:
            growing &= promise >= min_gain / 2
            growing &= jnp.where(growing & distinct, promise, 0).sum(-1, keepdims=True) >= min_gain
        return self._replace(
            depth=self.depth + 1,
            tokens=tokens,
            probs=self.probs.at[:, :, self.depth].set(drawn.probs),
            logits=self.logits.at[:, :, self.depth].set(drawn.logits),
            growing=growing,
            promise=promise,
            spare_nodes=spare_nodes,
        )

    def proposal(self, root: Int[Array, " B"], order: Order) -> Proposal:
        merge = functools.partial(Tree.from_drafts, size=1 + order.shape.nodes)
        tree = jax.vmap(merge)(root, self.tokens, (self.tokens != NO_TOKEN).sum(-1))
        by_node = jax.vmap(Tree.by_node)
        return Proposal(tree, by_node(tree, self.probs), by_node(tree, self.logits))
