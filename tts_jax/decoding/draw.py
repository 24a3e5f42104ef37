"""The function through which every drafter chooses its tokens."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from tts_jax import ops
from tts_jax.core.rows import gather_rows
from tts_jax.core.sampling import Distribution, probabilities, sample
from tts_jax.core.steering import Opening
from tts_jax.decoding.state import State
from tts_jax.drafters.base import Drawn, Samples, Shape, over
from tts_jax.verify import coupled

_LARGEST_LOGIT = 1e30

# The target picks a token about as often as the drafter expects at temperature 1. Under independent
# sampling it also accepts this share of the others. Both were measured on SmolLM2.
_LUCK_OF_SAMPLING = 0.35


def draw(
    state: State,
    keys: Key[Array, " B"] | None,
    vocabulary: int,
    shape: Shape,
    opening: Opening | None,
    logits: Float[Array, "B P W"],
    paths: Int[Array, "B P L"],
    continued: Int[Array, "B K"],
    depth: Int[Array, "*P"],
) -> Drawn:
    """Ranks the tokens after each path and, given `keys`, samples one. With none, draws are coupled.

    Whatever `logits` hold, and however wide they are, each token comes from a proper distribution
    over the target's vocabulary. So a broken drafter can cost speed, but not correctness.
    """
    logits = over(vocabulary, logits)
    tame = jnp.where(jnp.isnan(logits), 0, jnp.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT))
    tame = opening.narrow(tame, depth) if opening else tame

    sampling = state.sampling.among_likeliest(shape.shortlist)
    temperature = jnp.where(sampling.is_greedy, 1, sampling.temperature)
    proposed = probabilities(tame, sampling._replace(temperature=temperature), state.transcript, paths)

    scores = jnp.log(proposed.probs)
    if keys is None or sampling.coupled is not None:
        noisy = (~sampling.is_greedy & ((keys is None) | sampling.is_matched))[:, None, None]
        scores = ops.when(
            noisy.any(), lambda x: x + jnp.where(noisy, _target_noise(state, proposed, depth), 0), scores
        )
    belief = ops.softmax(scores, 1 / temperature[:, None])
    best_promise, best = ops.largest(belief, shape.drafts)
    drawn = Drawn(logits, proposed.tokens_at(best), best_promise, samples=None)
    drawn, proposed, belief = jax.tree.map(lambda x: gather_rows(x, continued), (drawn, proposed, belief))
    return drawn if keys is None else drawn._replace(samples=_samples(keys, proposed, belief, depth.min()))


def _target_noise(state: State, proposed: Distribution, depth: Int[Array, "*P"]) -> Float[Array, "B #P M"]:
    every_token = jnp.arange(proposed.probs.shape[-1])[None, None].repeat(len(state.keys), axis=0)
    ids = every_token if proposed.tokens is None else proposed.tokens
    positions = state.transcript.lengths[:, None, None] + depth[..., None]
    return jax.vmap(coupled.noise)(state.keys, positions, ids)


def _samples(
    keys: Key[Array, " B"], proposed: Distribution, belief: Float[Array, "B K M"], depth: Array
) -> Samples:
    def sample_row(key: Array, row: Float[Array, "K M"]) -> Int[Array, " K"]:
        return jax.vmap(sample)(jax.random.split(jax.random.fold_in(key, depth), len(row)), row)

    columns = jax.vmap(sample_row)(keys, proposed.probs)[..., None]
    promise = _LUCK_OF_SAMPLING + (1 - _LUCK_OF_SAMPLING) * jnp.take_along_axis(belief, columns, axis=-1)
    return Samples(proposed.tokens_at(columns)[..., 0], promise[..., 0], proposed)
