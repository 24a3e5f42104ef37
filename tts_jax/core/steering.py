"""What a grammar, which lives on the host, tells a round.

A set of tokens is a row of bits: token t is bit t % 32 of word t // 32.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from tts_jax.core.tree import NO_TOKEN, Tree

WORD = 32


def only(allowed: UInt32[ArrayLike, "... W"], logits: Float[Array, "... V"]) -> Float[Array, "... V"]:
    """Rules out the tokens that are not `allowed`."""
    bits = jnp.asarray(allowed)[..., None] >> jnp.arange(WORD, dtype=jnp.uint32) & 1
    return jnp.where(bits.reshape(*bits.shape[:-2], -1)[..., : logits.shape[-1]] == 1, logits, -jnp.inf)


class Opening(NamedTuple):
    """What is known of a round before its draft. It only helps the drafter.

    Attributes:
        forced: The tokens that must come next, padded with `NO_TOKEN`.
        allowed: What may follow them.
    """

    forced: Int[ArrayLike, "B F"]
    allowed: UInt32[ArrayLike, "B W"]

    @property
    def lengths(self) -> Int[Array, " B"]:
        return jnp.not_equal(self.forced, NO_TOKEN).sum(-1)

    def narrow(self, logits: Float[Array, "B P V"], depth: Int[Array, "*P"]) -> Float[Array, "B P V"]:
        """The drafter's logits for the token at `depth`, as far as the grammar is known there."""
        depth, lengths = depth.reshape(-1), self.lengths[:, None, None]
        forced = jnp.take(jnp.asarray(self.forced), depth, axis=1, mode="clip")[..., None]
        certain = jnp.where(jnp.arange(logits.shape[-1]) == forced, 0, -jnp.inf)
        logits = jnp.where(
            depth[:, None] == lengths, only(jnp.asarray(self.allowed)[:, None], logits), logits
        )
        return jnp.where(depth[:, None] < lengths, certain, logits)


class Steering(NamedTuple):
    """A draft as the grammars have left it. A row whose tree has been changed must be verified by matching.

    Attributes:
        tree: Without the tokens that they refuse, and with some that they force.
        origins: The node of the draft that each node was, or -1.
        allowed: What may follow each node.
    """

    tree: Tree
    origins: Int[ArrayLike, "B N"]
    allowed: UInt32[ArrayLike, "B N W"]

    def places(self) -> tuple[Int[Array, "B N"], Bool[Array, "B N"]]:
        """Where each node of the draft is now, and whether it is anywhere."""
        origins = jnp.asarray(self.origins)
        is_at = origins[:, None] == jnp.arange(origins.shape[1])[:, None]
        return is_at.argmax(-1), is_at.any(-1)
