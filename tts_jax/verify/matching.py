"""Verification of any tree: draw the target's own token at each node, and walk down while it is there."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tts_jax.core.sampling import Distribution, sample
from tts_jax.core.tree import Tree
from tts_jax.verify.base import Verdict


def match(key: PRNGKeyArray, tree: Tree, target_probs: Float[Array, "N V"]) -> Verdict:
    """Draws with fresh randomness."""
    return walk(tree, jax.vmap(sample)(jax.random.split(key, len(target_probs)), target_probs))


@dataclasses.dataclass(frozen=True)
class Coupled:
    """Draws with noise that depends on the key, the position and the token's id alone.

    So the text of a key does not depend on the drafts, and a drafter that sees the same noise can
    guess the draw (Daliri et al. 2024).
    """

    def __call__(
        self,
        key: PRNGKeyArray,
        tree: Tree,
        target_probs: Float[Array, "N V"],
        position: Int[Array, ""],
        ids: Int[Array, "N V"] | None = None,
    ) -> Verdict:
        """Verifies one row.

        Args:
            key: The same for every round of a text.
            tree: Any candidates.
            target_probs: The target's distribution after each node.
            position: The place in the text of the token after the root.
            ids: The token behind each column, if the columns are not the vocabulary in order.
        """
        if ids is None:
            # Nodes of one depth share their noise.
            places = position + jnp.arange(tree.depth + 1)[:, None]
            noise = self.noise(key, places, jnp.arange(target_probs.shape[-1]))[tree.depths()]
        else:
            noise = self.noise(key, position + tree.depths()[:, None], ids)
        columns = jnp.argmax(jnp.log(target_probs) + noise, axis=-1, keepdims=True)
        return walk(tree, Distribution(target_probs, ids).tokens_at(columns)[:, 0])

    def noise(self, key: PRNGKeyArray, position: Int[Array, "..."], ids: Int[Array, "..."]) -> Array:
        """Gumbel noise. The token at a position is the one with the most log-probability plus noise."""

        @jnp.vectorize
        def bits(position: Array, token: Array) -> Array:
            return jax.random.key_data(jax.random.fold_in(jax.random.fold_in(key, position), token))[0]

        # Small uniforms keep all 32 bits, and they decide how often a rare token wins.
        uniform = jnp.minimum((bits(position, ids).astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        return -jnp.log(-jnp.log1p(-uniform))


def walk(tree: Tree, draws: Int[Array, " N"]) -> Verdict:
    """Follows the token that was drawn after each node for as long as the tree has it."""
    node = tree.descend(tree.tokens == draws[tree.parents])
    return Verdict(node, draws[node])


coupled = Coupled()
