"""The rules that carry nothing between rounds. docs/algorithms.md says why they are exact."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tts_jax.sampling import sample
from tts_jax.tree import Tree
from tts_jax.verify import splits
from tts_jax.verify.base import Verdict, first_to_pass, or_else, ratio


class Odds(NamedTuple):
    """The law of a verdict, given the drafts.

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
    """A `Rule` that moves the target's mass down the tree, dividing it at each node.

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
        next_nodes = tree.next_nodes()
        size = len(next_nodes)

        def split_at(node: Array, weights: Float[Array, " N"]) -> splits.Split:
            mass = target_probs[node] * (weights[node] if self.blockwise else 1)
            children = next_nodes[node]
            return self.split(splits.Fork(mass, draft_probs[node], tree.tokens[children], children > 0))

        def pass_down(weights: Float[Array, " N"], node: Array) -> tuple[Array, Array]:
            split = split_at(node, weights)
            weights += _child_weights(split.claims, next_nodes[node], size)
            return weights, ratio(split.leftover.sum(), split.miss)

        weights, pass_chances = jax.lax.scan(pass_down, jax.nn.one_hot(0, size), jnp.arange(size))
        if self.blockwise:
            nodes = first_to_pass(pass_chances.at[0].set(1), tree.post_order())
        else:
            entered = first_to_pass(weights, tree.elder_siblings())
            reached = jnp.where(tree.ancestry(), entered, 1).prod(-1)
            nodes = reached * jnp.where(tree.children(), 1 - weights, 1).prod(-1)
        return Odds(nodes, lambda node: or_else(split_at(node, weights).leftover, target_probs[node]))


def _child_weights(claims: Float[Array, " K"], children: Int[Array, " K"], size: int) -> Float[Array, " N"]:
    """Each child's claim on its parent, given that the children before it have failed."""
    nodes = jnp.arange(size)[:, None]
    pooled = jnp.where(children == nodes, claims, 0).sum(-1)
    return ratio(pooled, 1 - jnp.where(children < nodes, claims, 0).sum(-1))


token = Transport(splits.in_turn, blockwise=False)
"""Speculative sampling (Leviathan et al. 2023; Chen et al. 2023), with recursive rejection."""

spectr = Transport(splits.evenly, blockwise=False)
"""SpecTr (Sun et al. 2023)."""

spectr_gbv = Transport(splits.evenly, blockwise=True)
"""SpecTr-GBV in its exact form: SpecTr at L = 1, and block verification at K = 1."""

balanced = Transport(splits.with_reserves, blockwise=True)
"""`spectr_gbv` with a division of each node's mass that is closer to optimal transport."""
