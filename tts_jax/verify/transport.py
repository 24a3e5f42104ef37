"""The rules that carry nothing between rounds. docs/algorithms.md says why they are exact."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tts_jax import ops
from tts_jax.core.sampling import sample
from tts_jax.core.tree import Tree
from tts_jax.verify import splits
from tts_jax.verify.base import Verdict, first_to_pass, or_else, ratio


class Odds(NamedTuple):
    """The distribution of a verdict, given the drafts.

    Attributes:
        nodes: The chance that each node is the last one accepted.
        next_mass: Gives, for that node, what the next token is drawn in proportion to.
    """

    nodes: Float[Array, " N"]
    next_mass: Callable[[Int[Array, ""]], Float[Array, " V"]]

    def draw(self, key: PRNGKeyArray) -> Verdict:
        node_key, token_key = jax.random.split(key)
        node = sample(node_key, self.nodes)
        return Verdict(node, sample(token_key, self.next_mass(node)))

    def accepted(self, tree: Tree) -> Float[Array, ""]:
        """The mean number of drafted tokens that are accepted."""
        return (self.nodes * tree.depths()).sum()


@dataclasses.dataclass(frozen=True)
class Transport:
    """A `Rule` that moves the target's mass down the tree, a level at a time, dividing it at each node.

    Attributes:
        split: How a node divides its mass.
        blockwise: If false, each token is judged alone, and for good. If true, a node passes its
            chance on as a weight, so a later token can make up for an earlier one.
    """

    split: splits.Splitter
    blockwise: bool

    def __call__(
        self,
        key: PRNGKeyArray,
        tree: Tree,
        draft_probs: Float[Array, "N V"],
        target_probs: Float[Array, "N V"],
    ) -> Verdict:
        return self.odds(tree, draft_probs, target_probs).draw(key)

    def odds(self, tree: Tree, draft_probs: Float[Array, "N V"], target_probs: Float[Array, "N V"]) -> Odds:
        assert tree.routes is not None, "only independent drafts have routes"

        def split_at(node: Array, weight: Array, level: _Level) -> splits.Split:
            mass = target_probs[node] * (weight if self.blockwise else 1)
            going = (level.nodes == node) & (level.children > 0)
            return self.split(splits.Fork(mass, draft_probs[node], level.tokens, going))

        def pass_down(weights: Float[Array, " K"], level: _Level) -> tuple[Array, tuple[Array, ...]]:
            split = jax.vmap(split_at, (0, 0, None))(level.nodes, weights, level)
            return _child_weights(split.claims, level.children), (weights, split.leftover, split.miss)

        children = jnp.pad(tree.routes[:, 1:], ((0, 0), (0, 1)))
        levels = _Level(tree.routes.T, children.T, tree.tokens[children].T)
        _, by_level = ops.scan(pass_down, jnp.ones(tree.drafts), levels)
        weights, leftovers, misses = (tree.by_node(x.swapaxes(0, 1)) for x in by_level)
        weights = jnp.where(tree.valid, weights, 0)
        if self.blockwise:
            pass_chances = jnp.where(tree.valid, ratio(leftovers.sum(-1), misses), 0)
            nodes = first_to_pass(pass_chances.at[0].set(1), tree.post_order())
        else:
            entered = first_to_pass(weights, tree.elder_siblings())
            reached = jnp.where(tree.ancestry(), entered, 1).prod(-1)
            nodes = reached * jnp.where(tree.children(), 1 - weights, 1).prod(-1)
        return Odds(nodes, lambda node: or_else(leftovers[node], target_probs[node]))


class _Level(NamedTuple):
    """Each draft's node at one depth, and the child and token that it goes on to; child 0 if it does not."""

    nodes: Int[Array, "*L K"]
    children: Int[Array, "*L K"]
    tokens: Int[Array, "*L K"]


def _child_weights(claims: Float[Array, "K K"], children: Int[Array, " K"]) -> Float[Array, " K"]:
    """The claim of each draft's child on its parent, given that the children before it have failed."""
    pooled = jnp.where(children == children[:, None], claims, 0).sum(-1)
    return ratio(pooled, 1 - jnp.where(children < children[:, None], claims, 0).sum(-1))


token = Transport(splits.in_turn, blockwise=False)
"""Speculative sampling (Leviathan et al. 2023; Chen et al. 2023), with recursive rejection."""

spectr = Transport(splits.evenly, blockwise=False)
"""SpecTr (Sun et al. 2023)."""

spectr_gbv = Transport(splits.evenly, blockwise=True)
"""SpecTr-GBV in its exact form: SpecTr at L = 1, and block verification at K = 1."""

balanced = Transport(splits.with_reserves, blockwise=True)
"""`spectr_gbv` with a division of each node's mass that is closer to optimal transport."""
