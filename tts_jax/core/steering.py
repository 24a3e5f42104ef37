"""What a grammar, which lives on the host, tells a round.

A set of tokens is a row of bits: token t is bit t % 32 of word t // 32.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from tts_jax.core.tree import Tree

WORD = 32


def only(allowed: UInt32[ArrayLike, "... W"], logits: Float[Array, "... V"]) -> Float[Array, "... V"]:
    """Rules out the tokens that are not `allowed`."""
    bits = jnp.asarray(allowed)[..., None] >> jnp.arange(WORD, dtype=jnp.uint32) & 1
    return jnp.where(bits.reshape(*bits.shape[:-2], -1)[..., : logits.shape[-1]] == 1, logits, -jnp.inf)


class Opening(NamedTuple):
    """What is known of a round before its draft. It only helps the drafter.

    Attributes:
        forced: Tokens that are certain to come next, padded with `NO_TOKEN`. The draft begins after them.
        allowed: What its first token may be.
        drafts: False where so much is forced that the round has no room for a draft.
    """

    forced: Int[ArrayLike, "B F"]
    allowed: UInt32[ArrayLike, "B W"]
    drafts: Bool[ArrayLike, " B"]

    def narrow(self, logits: Float[Array, "B P V"], depth: Int[Array, "*P"]) -> Float[Array, "B P V"]:
        """The drafter's logits for the token at `depth`, as far as the grammar is known there."""
        return jnp.where(depth.reshape(-1, 1) == 0, only(jnp.asarray(self.allowed)[:, None], logits), logits)


class Steering(NamedTuple):
    """A draft as grammars or the memory have left it. A row with a changed tree must be matched.

    Attributes:
        tree: Without the tokens that a grammar refuses, and with more nodes for those that it forces.
        origins: The node of the draft that each node was, or -1.
        allowed: What may follow each node.
        guessed: The rows whose tree is another drafter's altogether. No others have been changed then.
    """

    tree: Tree
    origins: Int[ArrayLike, "B N"]
    allowed: UInt32[ArrayLike, "B N W"] | None
    guessed: Bool[Array, " B"] | None = None

    def places(self, count: int) -> tuple[Int[Array, "B M"], Bool[Array, "B M"]]:
        """Where each of the draft's `count` nodes is now, and whether it is anywhere."""
        is_at = jnp.asarray(self.origins)[:, None] == jnp.arange(count)[:, None]
        return is_at.argmax(-1), is_at.any(-1)
