"""SpecTr-GBV in its exact form: K drafts, verified as whole blocks.

Each node has a weight, the chance that it or a node below it is accepted. docs/algorithms.md
states the rule and why it is exact.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tts_jax.sampling import sample
from tts_jax.tree import Tree
from tts_jax.verify.base import Verdict, or_else, ratio

_RHO_TOLERANCE = 1e-4


class _Split(NamedTuple):
    """How a node divides its mass between the drafts that go on from it and itself."""

    offered: Float[Array, " V"]
    leftover: Float[Array, " V"]
    pass_chance: Float[Array, ""]


def spectr_gbv(
    key: PRNGKeyArray, tree: Tree, draft_probs: Float[Array, "N V"], target_probs: Float[Array, "N V"]
) -> Verdict:
    """Accepts the first node, in post-order, that passes its own coin. A `Rule`.

    At L = 1 this is SpecTr, and at K = 1 it is block verification.
    """
    next_nodes = tree.next_nodes()
    size = len(next_nodes)
    coin_key, token_key = jax.random.split(key)

    def split_at(node: Array, weights: Float[Array, " N"]) -> _Split:
        return _split(weights[node] * target_probs[node], draft_probs[node], next_nodes[node])

    # Weights flow down the tree, and each node learns its chance of passing.
    def pass_down(weights: Float[Array, " N"], node: Array) -> tuple[Array, Array]:
        split, children = split_at(node, weights), next_nodes[node]
        tokens = tree.tokens[children]
        chances = jnp.where(children > 0, ratio(split.offered[tokens], draft_probs[node, tokens]), 0)
        return weights + _child_weights(chances, children, size), split.pass_chance

    weights, pass_chances = jax.lax.scan(pass_down, jax.nn.one_hot(0, size), jnp.arange(size))

    # Post-order steps into the first child with a pass at or below it, for as long as there is one.
    passes = jax.random.uniform(coin_key, (size,)) < pass_chances
    node = tree.descend((tree.ancestry() & passes[:, None]).any(0))

    leftover = or_else(split_at(node, weights).leftover, target_probs[node])
    return Verdict(node, sample(token_key, leftover))


def _split(mass: Float[Array, " V"], proposal: Float[Array, " V"], children: Int[Array, " K"]) -> _Split:
    """Offers each draft min(proposal, mass / ρ), for the least ρ at which `mass` covers them all."""
    trials = (children > 0).sum()
    proposal = jnp.where(trials > 0, proposal, 0)

    def miss_chance(rho: Array) -> Array:
        # Summed directly: 1 - Σ offered would lose its digits when the drafter is nearly right.
        return jnp.maximum(proposal - mass * (1 / rho), 0).sum()

    def expected_trials(miss: Array) -> Array:
        return jnp.stack([jnp.where(done < trials, miss**done, 0) for done in range(len(children))]).sum()

    def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        covered = expected_trials(miss_chance(middle)) <= middle
        return jnp.where(covered, low, middle), jnp.where(covered, middle, high)

    # Any ρ that is covered is exact, and the upper bound always is.
    bisections = math.ceil(math.log2(1 + (len(children) - 1) / _RHO_TOLERANCE))
    bounds = (jnp.float32(1), jnp.maximum(trials, 1).astype(jnp.float32))
    _, rho = jax.lax.fori_loop(0, bisections, bisect, bounds)

    offered, miss = jnp.minimum(proposal, mass * (1 / rho)), miss_chance(rho)
    leftover = jnp.maximum(mass - offered * expected_trials(miss), 0)
    return _Split(offered, leftover, ratio(leftover.sum(), miss**trials))


def _child_weights(chances: Float[Array, " K"], children: Int[Array, " K"], size: int) -> Float[Array, " N"]:
    """Each child's claim on its parent, given that the children before it have failed."""
    earlier = jnp.tri(len(chances), k=-1, dtype=bool)
    claims = chances * jnp.where(earlier, 1 - chances, 1).prod(-1)
    nodes = jnp.arange(size)[:, None]
    pooled = jnp.where(children == nodes, claims, 0).sum(-1)
    return ratio(pooled, 1 - jnp.where(children < nodes, claims, 0).sum(-1))
