"""The function through which every drafter samples."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from tts_jax.drafters.base import Drawn
from tts_jax.engine.state import State
from tts_jax.rows import gather_rows
from tts_jax.sampling import probabilities, sample

_LARGEST_LOGIT = 1e30


def draw(
    state: State,
    keys: Key[Array, " B"],
    vocabulary: int,
    logits: Float[Array, "B K W"],
    drafts: Int[Array, "B K L"],
    depth: Int[Array, ""],
) -> Drawn:
    """Samples the next token of each draft under its row's settings.

    Whatever `logits` hold, and however wide they are, each token comes from a proper distribution
    over the target's vocabulary. So a broken drafter can cost speed, but not correctness.
    """
    logits = logits[..., :vocabulary]
    logits = jnp.where(jnp.isnan(logits), 0, jnp.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT))
    logits = jnp.pad(
        logits, ((0, 0), (0, 0), (0, vocabulary - logits.shape[-1])), constant_values=-jnp.inf
    )

    # The rules need drafts with one prefix to have one distribution, to the last bit.
    first_copies = (drafts[:, :, None] == drafts[:, None]).all(-1).argmax(-1)
    logits = gather_rows(logits, first_copies)
    probs = probabilities(logits, state.sampling, state.transcript, drafts)

    def draw_row(key: Array, row: Float[Array, "K V"]) -> Int[Array, " K"]:
        return jax.vmap(sample)(jax.random.split(jax.random.fold_in(key, depth), len(row)), row)

    return Drawn(jax.vmap(draw_row)(keys, probs), probs, logits)
