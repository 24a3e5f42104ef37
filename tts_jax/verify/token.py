"""Speculative sampling, token by token (Leviathan et al. 2023; Chen et al. 2023)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tts_jax.sampling import sample
from tts_jax.verify.base import Verdict, drafted_mask, or_else, ratio


@jax.jit
def token(
    key: PRNGKeyArray,
    drafts: Int[Array, "K L"],
    draft_probs: Float[Array, "K L V"],
    target_probs: Float[Array, "K L+1 V"],
    lengths: Int[Array, " K"] | None = None,
) -> Verdict:
    """At each position, tries the surviving drafts in turn against what the target has left.

    The arguments are those of `Rule`.
    """
    drafted = drafted_mask(drafts, draft_probs, target_probs, lengths)
    target_probs = target_probs.astype(jnp.float32)
    coin_key, token_key = jax.random.split(key)
    coins = jax.random.uniform(coin_key, drafts.shape)

    def advance(depth: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        alive, draft, accepted, left = carry
        trying = alive & drafted[:, depth]
        winner, left = _first_accepted(
            coins[:, depth], drafts[:, depth], trying, draft_probs[draft, depth], left
        )
        found = winner >= 0
        alive = found & trying & (drafts[:, depth] == drafts[winner, depth])
        draft = jnp.where(found, jnp.argmax(alive), draft)
        return (
            alive,
            draft,
            accepted + found,
            jnp.where(found, target_probs[draft, depth + 1], left),
        )

    start = (jnp.ones(len(drafts), bool), jnp.int32(0), jnp.int32(0), target_probs[0, 0])
    _, draft, accepted, left = jax.lax.fori_loop(0, drafts.shape[1], advance, start)
    return Verdict(draft, accepted, sample(token_key, left))


def _first_accepted(
    coins: Float[Array, " K"],
    tokens: Int[Array, " K"],
    trying: Bool[Array, " K"],
    proposal: Float[Array, " V"],
    left: Float[Array, " V"],
) -> tuple[Int[Array, ""], Float[Array, " V"]]:
    """The first draft to be accepted, or -1 and the distribution that every rejection leaves."""
    winner = jnp.int32(-1)
    for draft, candidate in enumerate(tokens):
        tried = trying[draft] & (winner < 0)
        passes = coins[draft] < ratio(left[candidate], proposal[candidate])
        winner = jnp.where(tried & passes, draft, winner)
        residual = or_else(jnp.maximum(left - proposal, 0), left)
        left = jnp.where(tried, residual / residual.sum(), left)
    return winner, left
