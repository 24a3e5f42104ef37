"""The function through which every drafter samples."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from tts_jax.drafters.base import Drawn
from tts_jax.engine.state import State
from tts_jax.rows import gather_rows
from tts_jax.sampling import probabilities, sample
from tts_jax.tree import first_copies

_LARGEST_LOGIT = 1e30

# A greedy draft leaves its copies for a runner-up that is at least this likely.
_WORTH_A_BRANCH = 0.08

# A greedy target agrees with a token about as often as the drafter expects. A sampling one also
# accepts this share of the others. Both were measured on SmolLM2.
_LUCK_OF_SAMPLING = 0.35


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
    logits = jnp.pad(logits, ((0, 0), (0, 0), (0, vocabulary - logits.shape[-1])), constant_values=-jnp.inf)

    # The rules need drafts with one prefix to have one distribution, to the last bit.
    originals = first_copies(drafts)
    logits = gather_rows(logits, originals)
    greedy = state.sampling.is_greedy[:, None]
    softened = state.sampling._replace(temperature=jnp.where(greedy[:, 0], 1, state.sampling.temperature))
    probs = probabilities(logits, softened, state.transcript, drafts)

    def sample_row(key: Array, row: Float[Array, "K V"]) -> Int[Array, " K"]:
        return jax.vmap(sample)(jax.random.split(jax.random.fold_in(key, depth), len(row)), row)

    tokens = jnp.where(greedy, _best_and_runners_up(probs, originals), jax.vmap(sample_row)(keys, probs))
    belief = jnp.take_along_axis(jax.nn.softmax(logits), tokens[..., None], axis=-1)[..., 0]
    promise = jnp.where(greedy, belief, _LUCK_OF_SAMPLING + (1 - _LUCK_OF_SAMPLING) * belief)
    return Drawn(tokens, probs, logits, promise)


def _best_and_runners_up(probs: Float[Array, "B K V"], originals: Int[Array, "B K"]) -> Int[Array, "B K"]:
    """Greedy drafts would be copies of one another, so copy j takes the token of rank j."""
    count, vocabulary = probs.shape[1:]
    copies_before = jnp.tril(originals[:, :, None] == originals[:, None], k=-1).sum(-1).ravel()
    best_probs, best_tokens = jax.lax.top_k(probs.reshape(-1, vocabulary), min(count, vocabulary))
    ranks = jnp.where(gather_rows(best_probs, copies_before) >= _WORTH_A_BRANCH, copies_before, 0)
    return gather_rows(best_tokens, ranks).reshape(originals.shape)
