"""Verification of a tree whose tokens were chosen rather than sampled."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tts_jax.sampling import sample
from tts_jax.tree import Tree


def match(
    key: PRNGKeyArray, tree: Tree, target_probs: Float[Array, "N V"]
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """Draws the target's own tokens, and walks down one row's tree while a child carries them.

    This is exact for any tree. Returns the last node reached and the token that follows it.
    """
    keys = jax.random.split(key, tree.depth + 1)
    below_root = jnp.arange(tree.tokens.size) > 0

    def descend(depth: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        # Paths that spell the same tokens are followed together.
        reached, node, token = carry
        reached = reached[tree.parents] & below_root & tree.valid & (tree.tokens == token)
        node = jnp.where(reached.any(), jnp.argmax(reached), node)
        return (
            reached,
            node,
            jnp.where(reached.any(), sample(keys[depth], target_probs[node]), token),
        )

    start = (~below_root, jnp.int32(0), sample(keys[0], target_probs[0]))
    _, node, token = jax.lax.fori_loop(1, tree.depth + 1, descend, start)
    return node, token
