"""What the rules for independent drafts have in common."""

from typing import NamedTuple, Protocol

import chex
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray


class Verdict(NamedTuple):
    """The text continues with `drafts[draft, :accepted]` and then `token`."""

    draft: Int[Array, ""]
    accepted: Int[Array, ""]
    token: Int[Array, ""]


class Rule(Protocol):
    def __call__(
        self,
        key: PRNGKeyArray,
        drafts: Int[Array, "K L"],
        draft_probs: Float[Array, "K L V"],
        target_probs: Float[Array, "K L+1 V"],
        lengths: Int[Array, " K"] | None = None,
    ) -> Verdict:
        """Verifies K drafts that were drawn independently.

        Args:
            key: Consumed.
            drafts: The drafted tokens.
            draft_probs: At [k, l], the very distribution that `drafts[k, l]` was drawn from.
                Drafts that share a prefix must share the distribution that follows it.
            target_probs: At [k, l], the target's distribution after `drafts[k, :l]`.
            lengths: Where each draft ends, if before L. Whether a draft ends after a token may
                depend on that draft's tokens so far, and on nothing else that is random.
        """


def drafted_mask(
    drafts: Int[Array, "K L"],
    draft_probs: Float[Array, "K L V"],
    target_probs: Float[Array, "K L+1 V"],
    lengths: Int[Array, " K"] | None,
) -> Bool[Array, "K L+1"]:
    """Checks a rule's arguments, and says at which depths each draft has a next token."""
    count, length = drafts.shape
    chex.assert_shape(target_probs, (count, length + 1, None))
    chex.assert_shape(draft_probs, (count, length, target_probs.shape[-1]))
    return (
        jnp.arange(length + 1) < (jnp.full(count, length) if lengths is None else lengths)[:, None]
    )


def ratio(numerator: Array, denominator: Array) -> Array:
    """A quotient that is a probability: at most 1, and 0 wherever the numerator is."""
    return jnp.where(numerator > 0, numerator / jnp.maximum(denominator, numerator), 0)


def or_else(mass: Float[Array, " V"], fallback: Float[Array, " V"]) -> Float[Array, " V"]:
    """`mass`, unless rounding has left none of it."""
    return jnp.where(mass.sum() > 0, mass, fallback)
