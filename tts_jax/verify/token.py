"""Speculative sampling, token by token (Leviathan et al. 2023; Chen et al. 2023)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tts_jax.sampling import sample
from tts_jax.tree import Tree
from tts_jax.verify.base import Verdict, or_else, ratio

_Walk = tuple[Int[Array, ""], Float[Array, " V"], Bool[Array, ""]]


def token(
    key: PRNGKeyArray, tree: Tree, draft_probs: Float[Array, "N V"], target_probs: Float[Array, "N V"]
) -> Verdict:
    """At each node, tries its drafts in turn against what the target has left. A `Rule`."""
    next_nodes = tree.next_nodes()
    coin_key, token_key = jax.random.split(key)

    def advance(walk: _Walk, coins: Float[Array, " K"]) -> tuple[_Walk, None]:
        node, left, walking = walk
        winner = jnp.int32(0)
        for child, coin in zip(next_nodes[node], coins, strict=True):
            tried = walking & (child > 0) & (winner == 0)
            candidate = tree.tokens[child]
            passes = coin < ratio(left[candidate], draft_probs[node, candidate])
            winner = jnp.where(tried & passes, child, winner)
            residual = or_else(jnp.maximum(left - draft_probs[node], 0), left)
            left = jnp.where(tried, residual / residual.sum(), left)
        found = winner > 0
        return (jnp.where(found, winner, node), jnp.where(found, target_probs[winner], left), found), None

    coins = jax.random.uniform(coin_key, (tree.depth, next_nodes.shape[1]))
    (node, left, _), _ = jax.lax.scan(advance, (jnp.int32(0), target_probs[0], jnp.bool(True)), coins)
    return Verdict(node, sample(token_key, left))
