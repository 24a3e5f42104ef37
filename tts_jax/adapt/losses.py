"""Losses between a recorded distribution and the drafter's, position by position."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tts_jax import ops

KEPT_TOKENS = 64

# Below the rounding error of a sum of probabilities, a remainder is noise.
_SMALLEST_REMAINDER = 1e-6


class Summary(NamedTuple):
    """A distribution as its most likely tokens, with one last outcome for all the others."""

    tokens: Int[Array, "... M"]
    probs: Float[Array, "... M+1"]

    @classmethod
    def of(cls, logits: Float[Array, "... V"]) -> Self:
        kept, tokens = ops.largest(ops.softmax(logits, 1), KEPT_TOKENS)
        remainder = 1 - kept.sum(-1, keepdims=True)
        remainder = jnp.where(remainder > _SMALLEST_REMAINDER, remainder, 0)
        return cls(tokens, jnp.concatenate([kept, remainder], axis=-1))

    def log_probs_under(self, logits: Float[Array, "... V"]) -> Float[Array, "... M+1"]:
        """The log-probability that `logits` give to each of this summary's outcomes."""
        # Tokens past the drafter's vocabulary were recorded with probability 0.
        kept = jnp.take_along_axis(jax.nn.log_softmax(logits), self.tokens, axis=-1, mode="clip")
        kept = jnp.where(self.tokens < logits.shape[-1], kept, jnp.finfo(kept.dtype).min)
        remainder = jnp.maximum(1 - jnp.exp(kept).sum(-1, keepdims=True), _SMALLEST_REMAINDER)
        return jnp.concatenate([kept, jnp.log(remainder)], axis=-1)


Loss = Callable[[Summary, Float[Array, "... V"]], Float[Array, "..."]]


def kl(recorded: Summary, logits: Float[Array, "... V"]) -> Float[Array, "..."]:
    """KL(recorded ‖ softmax(logits))."""
    gaps = jnp.log(recorded.probs) - recorded.log_probs_under(logits)
    return jnp.where(recorded.probs > 0, recorded.probs * gaps, 0).sum(-1)


def acceptance(recorded: Summary, logits: Float[Array, "... V"]) -> Float[Array, "..."]:
    """−log Σ min(recorded, softmax(logits)), the log of the chance that a token is accepted."""
    return -jnp.log(jnp.maximum(overlap(recorded, logits), 1e-8))


def overlap(recorded: Summary, logits: Float[Array, "... V"]) -> Float[Array, "..."]:
    return jnp.minimum(recorded.probs, jnp.exp(recorded.log_probs_under(logits))).sum(-1)


LOSSES: dict[str, Loss] = {"kl": kl, "acceptance": acceptance}
