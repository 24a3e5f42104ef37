"""Lets any rule work on a few listed tokens, in place of the vocabulary.

Each token is renamed to its column in the list before it. One more column stands for all the
tokens that the target, or else the drafter, rules out. No rule tells those apart.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tts_jax.core.sampling import Distribution, sample
from tts_jax.core.tree import Tree
from tts_jax.verify.base import Verdict


class Renamed(NamedTuple):
    """One row's round. `token_of` gives the token that a verdict on it stands for."""

    tree: Tree
    draft_probs: Float[Array, "N M"] | None
    target_probs: Float[Array, "N M"]
    token_of: Callable[[Verdict], Int[Array, ""]]


def on_shortlists(
    key: PRNGKeyArray, tree: Tree, proposed: Distribution | None, wanted: Distribution
) -> Renamed:
    """`key` is the rule's. Another is derived from it, to choose among the tokens that are not listed."""
    if wanted.tokens is not None:
        return _on_targets_list(tree, proposed, wanted.probs, wanted.tokens)
    if proposed is not None and proposed.tokens is not None:
        return _on_drafters_list(key, tree, proposed.probs, proposed.tokens, wanted.probs)
    return Renamed(tree, proposed.probs if proposed else None, wanted.probs, lambda verdict: verdict.token)


def _on_targets_list(
    tree: Tree, proposed: Distribution | None, probs: Float[Array, "N M"], listed: Int[Array, "N M"]
) -> Renamed:
    draft_probs = None
    if proposed is not None:
        assert proposed.tokens is not None, "one setting shortens both distributions"
        homes = _with_outsiders(proposed.tokens[..., None] == listed[:, None])
        draft_probs = jnp.where(homes, proposed.probs[..., None], 0).sum(-2)
    return Renamed(_renamed(tree, listed), draft_probs, _padded(probs), lambda verdict: listed[verdict])


def _on_drafters_list(
    key: PRNGKeyArray,
    tree: Tree,
    probs: Float[Array, "N M"],
    listed: Int[Array, "N M"],
    target_probs: Float[Array, "N V"],
) -> Renamed:
    # A node that was not drafted from lists nothing.
    nodes, listed = jnp.arange(len(listed))[:, None], jnp.where(probs > 0, listed, target_probs.shape[-1])
    inside = target_probs.at[nodes, listed].get(mode="fill", fill_value=0)
    # Summed directly: 1 - Σ inside would give them mass where they have none.
    outside = target_probs.at[nodes, listed].set(0, mode="drop")

    def token_of(verdict: Verdict) -> Int[Array, ""]:
        # The rule may split its key, and a split's keys are those of the small numbers folded in.
        outsider = sample(jax.random.fold_in(key, 2**31), outside[verdict.node])
        return jnp.append(listed[verdict.node], outsider)[verdict.token]

    lumped = jnp.concatenate([inside, outside.sum(-1, keepdims=True)], axis=-1)
    return Renamed(_renamed(tree, listed), _padded(probs), lumped, token_of)


def _renamed(tree: Tree, listed: Int[Array, "N M"]) -> Tree:
    return dataclasses.replace(
        tree, tokens=_with_outsiders(tree.tokens[:, None] == listed[tree.parents]).argmax(-1)
    )


def _with_outsiders(is_at: Bool[Array, "... M"]) -> Bool[Array, "... M+1"]:
    return jnp.concatenate([is_at, ~is_at.any(-1, keepdims=True)], axis=-1)


def _padded(probs: Float[Array, "N M"]) -> Float[Array, "N M+1"]:
    return jnp.pad(probs, ((0, 0), (0, 1)))
