"""Verification of a tree whose tokens were chosen rather than sampled."""

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from tts_jax.sampling import sample
from tts_jax.tree import Tree
from tts_jax.verify.base import Verdict


def match(key: PRNGKeyArray, tree: Tree, target_probs: Float[Array, "N V"]) -> Verdict:
    """Draws the target's own token at each node, and walks down while a child carries it.

    This is exact for any tree.
    """
    draws = jax.vmap(sample)(jax.random.split(key, len(target_probs)), target_probs)
    node = tree.descend(tree.tokens == draws[tree.parents])
    return Verdict(node, draws[node])
