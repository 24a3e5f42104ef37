"""Drafts by looking the text's suffix up in the text itself."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tts_jax.core.transcript import Transcript
from tts_jax.drafters.base import Drafter, DraftRequest, Proposal, Shape, Weights
from tts_jax.drafters.proposals import propose_guesses

# A look-up costs as much as the buffer is long, however short the text is.
_WINDOW = 32_768


@dataclasses.dataclass(frozen=True)
class NgramDrafter(Drafter):
    """Copies what followed the longest, then the latest, earlier occurrence of the suffix.

    Further drafts copy the best occurrences that continue with other tokens.
    """

    longest_suffix: int = 8

    def propose(
        self, weights: Weights, state: None, transcript: Transcript, request: DraftRequest
    ) -> tuple[None, Proposal]:
        drafts, lengths = jax.vmap(lambda row: self._look_up(row, request.shape))(searched(transcript))
        return state, propose_guesses(transcript, request, drafts, lengths)

    def _look_up(self, row: Transcript, shape: Shape) -> tuple[Int[Array, "K L"], Int[Array, " K"]]:
        matched, merit = matches(row, self.longest_suffix)
        drafts, lengths, spare_nodes = [], [], jnp.int32(shape.nodes)
        for drafts_left in range(shape.drafts, 0, -1):
            start = merit.argmax()
            drafts.append(copied(row, start, jnp.arange(shape.length)))
            # Where nodes are short, a long match takes more than its even share of them.
            share = jnp.clip(2 * matched[start], spare_nodes // drafts_left, spare_nodes)
            lengths.append(jnp.where(merit[start] > 0, jnp.minimum(share, shape.length), 0))
            spare_nodes -= lengths[-1]
            merit = jnp.where(row.tokens == row.tokens[start], 0, merit)
        return jnp.stack(drafts), jnp.stack(lengths)


def searched(transcript: Transcript) -> Transcript:
    """The part in which matches are sought."""
    if transcript.capacity <= _WINDOW:
        return transcript
    start = jnp.maximum(transcript.lengths - _WINDOW, 0)
    return Transcript(transcript.window(start, _WINDOW), transcript.lengths - start, start)


def matches(row: Transcript, longest: int) -> tuple[Int[Array, " T"], Int[Array, " T"]]:
    """How many tokens before each slot are the row's last ones, and a merit: longer, and then later."""
    slots = jnp.arange(row.capacity)
    matching, matched = slots < row.lengths, jnp.zeros_like(slots)
    for back in range(1, longest + 1):
        same = jnp.roll(row.tokens, back) == row.tokens[row.lengths - back]
        matching &= same & (slots >= back)
        matched += matching
    return matched, jnp.where(matched > 0, matched * row.capacity + slots, 0)


def copied(row: Transcript, start: Int[Array, ""], offsets: Int[Array, " L"]) -> Int[Array, " L"]:
    """A copy that reaches the end of the text goes on to copy itself."""
    return row.tokens[start + offsets % jnp.maximum(row.lengths - start, 1)]
