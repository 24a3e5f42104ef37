"""SpecTr-GBV in its exact form: K drafts, verified as whole blocks.

Drafts that share a prefix share a node. Each node has a weight, the chance that it or a node
below it is accepted. docs/algorithms.md states the rule and why it is exact.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tts_jax.sampling import sample
from tts_jax.verify.base import Verdict, drafted_mask, or_else, ratio

_BISECTIONS = 16


class _Split(NamedTuple):
    """How a node divides its mass between the drafts that run through it and itself."""

    offered: Float[Array, " V"]
    leftover: Float[Array, " V"]
    pass_chance: Float[Array, ""]


@jax.jit
def spectr_gbv(
    key: PRNGKeyArray,
    drafts: Int[Array, "K L"],
    draft_probs: Float[Array, "K L V"],
    target_probs: Float[Array, "K L+1 V"],
    lengths: Int[Array, " K"] | None = None,
) -> Verdict:
    """Accepts the first node, in post-order, that passes its own coin.

    The arguments are those of `Rule`. At L = 1 this is SpecTr, and at K = 1 block verification.
    """
    drafted = drafted_mask(drafts, draft_probs, target_probs, lengths)
    count, length = drafts.shape
    coin_key, token_key = jax.random.split(key)

    # together[l, i, j]: drafts i and j run through one node at depth l. The first speaks for it.
    agree = (drafts[:, None] == drafts[None]).transpose(2, 0, 1)
    agree = jnp.pad(agree, ((1, 0), (0, 0), (0, 0)), constant_values=True)
    together = jnp.cumsum(~agree, axis=0) == 0
    first = together.argmax(-1)

    def split_at(depth: Array, draft: Array, weight: Array) -> tuple[_Split, Array]:
        speaker = first[depth, draft]
        proposal = draft_probs[speaker, jnp.minimum(depth, length - 1)].astype(jnp.float32)
        mass = weight * target_probs[speaker, depth].astype(jnp.float32)
        trials = jnp.where(drafted[draft, depth], together[depth, draft].sum(), 0)
        return _split(mass, proposal, trials, count), proposal

    # Weights flow down the tree, and each node learns its chance of passing.
    def descend(weights: Array, depth: Array) -> tuple[Array, tuple[Array, Array]]:
        every_draft = jnp.arange(count)
        split, proposals = jax.vmap(split_at, (None, 0, 0))(depth, every_draft, weights)
        chosen = (every_draft, drafts[:, jnp.minimum(depth, length - 1)])
        chances = ratio(split.offered[chosen], proposals[chosen])
        below = _child_weights(chances, together[depth], together[jnp.minimum(depth + 1, length)])
        return below, (weights, split.pass_chance)

    _, (weights, pass_chances) = jax.lax.scan(descend, jnp.ones(count), jnp.arange(length + 1))

    coins = jax.random.uniform(coin_key, pass_chances.shape)
    passes = jnp.take_along_axis(coins < pass_chances, first, axis=1)
    draft, accepted = _first_in_post_order(passes, first)

    split, _ = split_at(accepted, draft, weights[accepted, draft])
    leftover = or_else(split.leftover, target_probs[draft, accepted])
    return Verdict(draft, accepted, sample(token_key, leftover))


def _split(
    mass: Float[Array, " V"], proposal: Float[Array, " V"], trials: Array, most: int
) -> _Split:
    """Offers each of `trials` drafts min(proposal, mass / ρ), for the least ρ that `mass` covers."""

    def miss_chance(rho: Array) -> Array:
        # Summed directly: 1 - Σ offered would lose its digits when the drafter is nearly right.
        return jnp.maximum(proposal - mass / rho, 0).sum()

    def expected_trials(miss: Array) -> Array:
        return sum((jnp.where(done < trials, miss**done, 0) for done in range(most)), jnp.zeros(()))

    def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        covered = expected_trials(miss_chance(middle)) <= middle
        return jnp.where(covered, low, middle), jnp.where(covered, middle, high)

    # Any ρ that is covered is exact, and the upper bound always is.
    bounds = (jnp.float32(1), jnp.maximum(trials, 1).astype(jnp.float32))
    _, rho = jax.lax.fori_loop(0, _BISECTIONS, bisect, bounds) if most > 1 else bounds

    offered = jnp.where(trials > 0, jnp.minimum(proposal, mass / rho), 0)
    miss = miss_chance(rho)
    leftover = jnp.maximum(mass - offered * expected_trials(miss), 0)
    return _Split(offered, leftover, ratio(leftover.sum(), miss**trials))


def _child_weights(
    chances: Float[Array, " K"], same_parent: Bool[Array, "K K"], same_child: Bool[Array, "K K"]
) -> Float[Array, " K"]:
    """Each child's claim on its parent, given that the children before it have failed."""
    earlier = same_parent & jnp.tri(len(chances), k=-1, dtype=bool)
    claims = chances * jnp.where(earlier, 1 - chances, 1).prod(-1)
    order = same_child.argmax(-1)
    pooled = jnp.where(same_child, claims, 0).sum(-1)
    before = jnp.where(same_parent & (order < order[:, None]), claims, 0).sum(-1)
    return ratio(pooled, 1 - before)


def _first_in_post_order(
    passes: Bool[Array, "L+1 K"], first: Int[Array, "L+1 K"]
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """Steps into the first child with a pass at or below it, for as long as there is one."""
    depths, count = passes.shape
    deepest_pass = jnp.where(passes, jnp.arange(depths)[:, None], 0).max(0)

    def step_down(depth: Array, node: tuple[Array, Array]) -> tuple[Array, Array]:
        draft, accepted = node
        promising = (first[depth - 1] == draft) & (deepest_pass >= depth)
        child = jnp.where(promising, first[depth], count).min()
        return jnp.where(child < count, child, draft), accepted + (child < count)

    return jax.lax.fori_loop(1, depths, step_down, (jnp.int32(0), jnp.int32(0)))
