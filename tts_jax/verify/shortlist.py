"""Lets any rule work on the few tokens that top-k keeps, in place of the vocabulary."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from tts_jax.sampling import Distribution
from tts_jax.tree import Tree


def on_shortlists(
    tree: Tree, proposed: Distribution | None, wanted: Distribution
) -> tuple[Tree, Float[Array, "N M"] | None, Float[Array, "N M"]]:
    """One row's round, with each token renamed to its column in the target's shortlist before it.

    One more column stands for all the tokens that the target rules out, which no rule tells apart.
    """
    if wanted.tokens is None:
        return tree, None if proposed is None else proposed.probs, wanted.probs

    def with_outsiders(listed: Array) -> Array:
        return jnp.concatenate([listed, ~listed.any(-1, keepdims=True)], axis=-1)

    columns = with_outsiders(tree.tokens[:, None] == wanted.tokens[tree.parents]).argmax(-1)
    draft_probs = None
    if proposed is not None:
        assert proposed.tokens is not None, "one setting shortens both distributions"
        homes = with_outsiders(proposed.tokens[..., None] == wanted.tokens[:, None])
        draft_probs = jnp.where(homes, proposed.probs[..., None], 0).sum(-2)
    return dataclasses.replace(tree, tokens=columns), draft_probs, jnp.pad(wanted.probs, ((0, 0), (0, 1)))
