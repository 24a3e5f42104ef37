"""The protocol of a rule, and what the rules share."""

from typing import NamedTuple, Protocol

import chex
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tts_jax.tree import Tree


class Verdict(NamedTuple):
    """The text continues with the path to `node`, and then with `token`."""

    node: Int[Array, ""]
    token: Int[Array, ""]


class Rule(Protocol):
    def __call__(
        self,
        key: PRNGKeyArray,
        tree: Tree,
        draft_probs: Float[Array, "N V"],
        target_probs: Float[Array, "N V"],
    ) -> Verdict:
        """Verifies one row's independent drafts.

        Args:
            key: Consumed.
            tree: The drafts. Which of them go on to a further token may depend on all the tokens
                drawn so far, but not on that token.
            draft_probs: The very distribution that each node's children were drawn from.
            target_probs: The target's distribution after each node.
        """


def verify_drafts(
    rule: Rule,
    key: PRNGKeyArray,
    drafts: Int[Array, "K L"],
    draft_probs: Float[Array, "K L V"],
    target_probs: Float[Array, "K L+1 V"],
) -> tuple[Int[Array, " L+1"], Int[Array, ""]]:
    """Applies a rule to K drafts as bare arrays. Returns tokens, and how many of them to keep.

    At [k, l], `draft_probs` holds the distribution that `drafts[k, l]` was drawn from, and
    `target_probs` the target's after `drafts[k, :l]`.
    """
    count, length = drafts.shape
    chex.assert_shape(target_probs, (count, length + 1, None))
    chex.assert_shape(draft_probs, (count, length, target_probs.shape[-1]))
    tree = Tree.from_drafts(jnp.int32(0), drafts, jnp.full(count, length), 1 + drafts.size)
    proposed, wanted = (tree.by_node(probs).astype(jnp.float32) for probs in (draft_probs, target_probs))
    _, tokens, kept = tree.continuation(*rule(key, tree, proposed, wanted))
    return tokens, kept


def ratio(numerator: Array, denominator: Array) -> Array:
    """A quotient that is a probability: at most 1, and 0 wherever the numerator is."""
    return jnp.where(numerator > 0, numerator / jnp.maximum(denominator, numerator), 0)


def or_else(mass: Float[Array, " V"], fallback: Float[Array, " V"]) -> Float[Array, " V"]:
    """`mass`, unless rounding has left none of it."""
    return jnp.where(mass.sum() > 0, mass, fallback)
