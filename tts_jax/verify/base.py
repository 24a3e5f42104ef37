"""The protocols of rules, and what the rules share."""

import abc
from typing import Any, NamedTuple, Protocol

import chex
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tts_jax.core.tree import Tree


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


class RuleWithMemory(abc.ABC):
    """A rule that leaves part of its correction to later rounds."""

    @abc.abstractmethod
    def blank(self, length: int) -> Any:
        """One row's memory before its first round, for drafts of this length."""

    @abc.abstractmethod
    def __call__(
        self,
        key: PRNGKeyArray,
        tree: Tree,
        draft_probs: Float[Array, "N V"],
        target_probs: Float[Array, "N V"],
        memory: Any,
    ) -> tuple[Verdict, Any]:
        """As a `Rule`, but it takes the memory that the round before returned."""


class TreeRule(abc.ABC):
    """A rule for any tree, however its tokens were chosen. Its columns are always the vocabulary."""

    @abc.abstractmethod
    def __call__(
        self,
        key: PRNGKeyArray,
        tree: Tree,
        target_probs: Float[Array, "N V"],
        target_logits: Float[Array, "N V"],
    ) -> Verdict:
        """Verifies one row.

        Args:
            key: Consumed.
            tree: The candidates. Only nodes that are `valid` may be accepted.
            target_probs: The target's distribution after each node, which is one-hot at temperature 0.
            target_logits: The same before any sampling setting.
        """


def from_arrays(
    drafts: Int[Array, "K L"], draft_probs: Float[Array, "K L V"], target_probs: Float[Array, "K L+1 V"]
) -> tuple[Tree, Float[Array, "N V"], Float[Array, "N V"]]:
    """What a rule takes after its key, from K drafts as bare arrays.

    At [k, l], `draft_probs` holds the distribution that `drafts[k, l]` was drawn from, and
    `target_probs` the target's after `drafts[k, :l]`.
    """
    count, length = drafts.shape
    chex.assert_shape(target_probs, (count, length + 1, None))
    chex.assert_shape(draft_probs, (count, length, target_probs.shape[-1]))
    tree = Tree.from_drafts(jnp.int32(0), drafts, jnp.full(count, length), 1 + drafts.size)
    return tree, tree.by_node(draft_probs).astype(jnp.float32), tree.by_node(target_probs).astype(jnp.float32)


def verify_drafts(
    rule: Rule,
    key: PRNGKeyArray,
    drafts: Int[Array, "K L"],
    draft_probs: Float[Array, "K L V"],
    target_probs: Float[Array, "K L+1 V"],
) -> tuple[Int[Array, " L+1"], Int[Array, ""]]:
    """Applies a rule to the arguments of `from_arrays`. Returns tokens, and how many of them to keep."""
    tree, proposed, wanted = from_arrays(drafts, draft_probs, target_probs)
    return tree.spell(*rule(key, tree, proposed, wanted))


def first_to_pass(pass_chances: Float[Array, " N"], precedes: Bool[Array, "N N"]) -> Float[Array, " N"]:
    """Each node's chance of being the first to pass, if it is tested after the nodes in its row."""
    return pass_chances * jnp.where(precedes, 1 - pass_chances, 1).prod(-1)


def ratio(numerator: Array, denominator: Array) -> Array:
    """A quotient that is a probability: at most 1, and 0 wherever the numerator is."""
    # An accelerator's division can be off by an ulp either way, even for x / x.
    quotient = jnp.where(numerator < denominator, jnp.minimum(numerator / denominator, 1), 1)
    return jnp.where(numerator > 0, quotient, 0)


def or_else(mass: Float[Array, "... V"], fallback: Float[Array, "... V"]) -> Float[Array, "... V"]:
    """`mass`, unless rounding has left none of it."""
    return jnp.where(mass.sum(-1, keepdims=True) > 0, mass, fallback)
