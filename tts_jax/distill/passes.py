"""The ways in which a drafter drafts from many places of a known text at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tts_jax.core.rows import gather_rows
from tts_jax.core.transcript import Transcript
from tts_jax.core.tree import Tree
from tts_jax.distill.lessons import Lesson
from tts_jax.drafters import neural
from tts_jax.drafters.base import Observation, Weights
from tts_jax.drafters.eagle3 import Eagle3
from tts_jax.drafters.neural import NeuralDrafter, Record
from tts_jax.models.block import Block
from tts_jax.models.network import TABLE


class Drafts(NamedTuple):
    """The drafter's guesses at what follows some `places` of each text, each at some depth of a draft."""

    places: Int[Array, "B S N"]
    depths: Int[Array, " N"]
    taught: Bool[Array, "B S N"]
    logits: Callable[[Weights], Float[Array, "B S N V"]]


def from_roots(drafter: NeuralDrafter, lesson: Lesson, length: int) -> Drafts:
    """Each root's true continuation as a draft, by the pass that any drafter adapts with."""
    tokens, _, lengths, roots, (features, _) = lesson
    features, depths = features.astype(jnp.float32), jnp.arange(length + 1)
    places = roots[..., None] + depths
    valid = places < lengths[:, None, None]
    parents = jnp.broadcast_to(jnp.maximum(depths - 1, 0), places.shape)
    chains = Tree(gather_rows(tokens, places), parents, valid, routes=None, depth=length)
    records = Record(chains, roots, jnp.where(roots[..., None] > 0, gather_rows(features, roots - 1), 0))

    # The drafter reads the text inside the gradient, so that what it caches is trained too.
    def logits(weights: Weights) -> Float[Array, "B S N V"]:
        seen = Observation(features, 0 * lengths, lengths - 1)
        # Without the barrier, XLA spends seconds folding attention over a cache of zeros.
        empty = jax.lax.optimization_barrier(drafter.empty(weights, *tokens.shape))
        state = drafter.observe(weights, empty, Transcript(tokens, lengths, lengths), seen)
        return drafter.replay(weights, state, records)[:, :, :length]

    return Drafts(places[..., :length], depths[:length], valid[..., :length], logits)


def next_tokens(drafter: NeuralDrafter, lesson: Lesson) -> Drafts:
    """For a language model, whose guess at a token is the same at every depth."""
    tokens, starts, lengths, *_ = lesson

    def logits(weights: Weights) -> Float[Array, "B 1 T V"]:
        module, cache = (
            drafter.model.bind(weights.drafter_tensors),
            drafter.empty(weights, len(tokens), 1).cache,
        )
        return module.logits(module.read(Block.from_text(tokens, cache, lengths), cache).hidden)[:, None]

    places = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    taught = (places >= starts[:, None]) & (places < lengths[:, None])
    return Drafts(places[:, None], jnp.zeros(tokens.shape[1], jnp.int32), taught[:, None], logits)


def unrolled(drafter: NeuralDrafter, lesson: Lesson, length: int) -> Drafts:
    """For EAGLE-3, in its own vocabulary: a draft's first token at every place, and the rest at the roots.

    Reading the text gives every first token, and the head is all that it adds.
    """
    tokens, starts, lengths, roots, (features, _) = lesson
    (batch, width), count, levels = tokens.shape, roots.shape[1], jnp.arange(1, length)
    # Entry j is that of the token at place j + 1.
    firsts, later = jnp.arange(1, width), roots[:, None] + levels[:, None]
    real = (roots[:, None] > 0) & (later < lengths[:, None, None])

    def logits(weights: Weights) -> Float[Array, "B 1 N V"]:
        module: Eagle3 = drafter.model.bind(
            {"embed_tokens.weight": weights.target[TABLE], **weights.drafter_tensors}
        )
        cache = drafter.empty(weights, batch, 1).cache
        text = Block.from_text(tokens[:, 1:], cache, lengths - 1)
        outputs, read = module.step(module.from_features(features[:, :-1]), text, cache)
        drafted = []
        sees, level = firsts <= roots[..., None], gather_rows(outputs, roots - 1)
        for depth in range(length - 1):
            block = neural.behind(
                gather_rows(tokens, later[:, depth]), cache.lengths[:, None], sees, real[:, depth]
            )
            level, fresh = module.step(module.from_output(level), block, cache, read)
            read = jax.tree.map(lambda *each: jnp.concatenate(each, axis=2), read, fresh)
            sees = block.dense
            drafted.append(level)
        return module.own_logits(jnp.concatenate([outputs, *drafted], axis=1))[:, None]

    places = jnp.concatenate([jnp.tile(firsts, (batch, 1)), later.reshape(batch, -1)], axis=1)
    taught = [(firsts >= starts[:, None]) & (firsts < lengths[:, None]), real.reshape(batch, -1)]
    depths = jnp.concatenate([0 * firsts, levels.repeat(count)])
    return Drafts(places[:, None], depths, jnp.concatenate(taught, axis=1)[:, None], logits)
