"""Drafts by looking the text's suffix up in the text itself."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tts_jax.drafters.base import Drafter, Order, Proposal, Weights
from tts_jax.transcript import Transcript
from tts_jax.tree import Tree


@dataclasses.dataclass(frozen=True)
class NgramDrafter(Drafter):
    """Copies what followed the longest, then the latest, earlier occurrence of the suffix.

    Further drafts copy the best occurrences that continue with other tokens.
    """

    longest_suffix: int = 8

    def propose(
        self, weights: Weights, state: None, transcript: Transcript, order: Order
    ) -> tuple[None, Proposal]:
        drafts, lengths = jax.vmap(lambda row: self._look_up(row, order))(transcript)
        return state, Proposal(Tree.from_drafts(transcript.last_token(), drafts, lengths, "ranked"))

    def _look_up(self, row: Transcript, order: Order) -> tuple[Int[Array, "K L"], Int[Array, " K"]]:
        # A continuation that starts at a slot is as good as the tokens before it are long a match.
        slots = jnp.arange(row.capacity)
        matching, matched = slots < row.lengths, jnp.zeros_like(slots)
        for back in range(1, self.longest_suffix + 1):
            same = jnp.roll(row.tokens, back) == row.tokens[row.lengths - back]
            matching &= same & (slots >= back)
            matched += matching
        merit = jnp.where(matched > 0, matched * row.capacity + slots, 0)

        drafts, lengths = [], []
        for _ in range(order.drafts):
            start = merit.argmax()
            # A copy that reaches the end of the text goes on to copy itself.
            period = jnp.maximum(row.lengths - start, 1)
            drafts.append(row.tokens[start + jnp.arange(order.length) % period])
            lengths.append(jnp.where(merit[start] > 0, order.length, 0))
            merit = jnp.where(row.tokens == row.tokens[start], 0, merit)
        return jnp.stack(drafts), jnp.stack(lengths)
