"""One step of distillation: the target reads whole texts, and the drafter drafts from many places in them."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from tts_jax.adapt import losses
from tts_jax.adapt.learner import Adapter, Examples, Learner, Replay
from tts_jax.adapt.parameters import FullWeights
from tts_jax.core.rows import gather_rows
from tts_jax.core.transcript import Transcript
from tts_jax.core.tree import Tree
from tts_jax.drafters.base import Observation, Weights, over
from tts_jax.drafters.neural import NeuralDrafter, Record
from tts_jax.models.block import Block
from tts_jax.models.language_model import LanguageModel
from tts_jax.models.layers import in_target_vocabulary
from tts_jax.models.network import Tensors
from tts_jax.models.packing import Packing
from tts_jax.models.transformer import Reading


class Lesson(NamedTuple):
    """Texts padded on the right, and the positions in each that drafts are rooted at."""

    tokens: Int[Array, "B T"]
    lengths: Int[Array, " B"]
    roots: Int[Array, "B S"]


@dataclasses.dataclass(frozen=True)
class _Student(FullWeights):
    """Each column of `fc` trains in units of its starting size, which suits the channel that it reads.

    The embedding stays as it is, since a tied one would take most of a small drafter's update.
    """

    frozen: tuple[str, ...] = ("model.embed_tokens",)

    def fresh(self, tensors: Tensors, packing: Packing) -> Tensors:
        return {name: x / _units(name, tensors) for name, x in super().fresh(tensors, packing).items()}

    def serve(self, parameters: Tensors, tensors: Tensors, packing: Packing) -> Tensors:
        return super().serve(
            {name: x * _units(name, tensors) for name, x in parameters.items()}, tensors, packing
        )


def _units(name: str, tensors: Tensors) -> Float[Array, " in"] | float:
    if name != "fc.weight":
        return 1.0
    start = tensors[name].astype(jnp.float32)
    return jnp.sqrt(jnp.square(start).mean(0) * start.shape[1])


def _optimizer(learning_rate: float) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate, b2=0.95))


@dataclasses.dataclass(frozen=True)
class Trainer:
    target: LanguageModel
    drafter: NeuralDrafter
    draft_length: int

    @functools.cached_property
    def learner(self) -> Learner:
        return Learner(optax.inject_hyperparams(_optimizer)(learning_rate=0.0), _Student()).for_drafter(
            self.drafter
        )

    @functools.partial(jax.jit, static_argnums=0, donate_argnames="adapter")
    def step(
        self, weights: Weights, adapter: Adapter, lesson: Lesson, learning_rate: Float[Array, ""]
    ) -> tuple[Adapter, Float[Array, ""]]:
        """Returns the mean loss too."""
        optimizer = optax.tree.set(adapter.optimizer, learning_rate=jnp.full(1, learning_rate))
        adapter, info = self.learner.update(
            adapter._replace(optimizer=optimizer), weights, *self._set(weights, lesson)
        )
        return adapter, info.loss.mean()

    @functools.partial(jax.jit, static_argnums=0)
    def acceptance_length(self, weights: Weights, adapter: Adapter, lesson: Lesson) -> Float[Array, ""]:
        """An estimate for one draft at temperature 1, from Σ min(p, q) along the true text."""
        examples, replay = self._set(weights, lesson, within_vocabulary=False)
        examples = jax.tree.map(lambda x: x.swapaxes(0, 1), examples)
        logits = replay(self.learner.attach(weights, adapter.served), examples.record)
        chances = jnp.where(examples.on_path, losses.overlap(examples.target, logits), 0)
        return 1 + chances.cumprod(-1).sum(-1).mean()

    @functools.partial(jax.jit, static_argnums=0)
    def feature_sizes(self, target_tensors: Tensors, lesson: Lesson) -> Float[Array, " F"]:
        """Each channel's root mean square. The first position is left out, as it dwarfs the others."""
        places = jnp.arange(lesson.tokens.shape[1])
        counted = (places > 0) & (places < lesson.lengths[:, None])
        features = self._read(target_tensors, lesson).features
        return jnp.sqrt(jnp.square(features).mean((0, 1), where=counted[..., None]) + 1e-12)

    def _read(self, target_tensors: Tensors, lesson: Lesson) -> Reading:
        cache = self.target.empty_cache(target_tensors, len(lesson.tokens), 1)
        block = Block.from_text(lesson.tokens, cache, lesson.lengths)
        return self.target.bind(target_tensors).read(block, cache, self.drafter.taps)

    def _set(
        self, weights: Weights, lesson: Lesson, within_vocabulary: bool = True
    ) -> tuple[Examples, Replay]:
        """Each root's true continuation as a draft, and the drafter's pass over all of them."""
        tokens, lengths, roots = lesson
        batch, width = tokens.shape
        reading = self._read(weights.target, lesson)
        logits = self.target.bind(weights.target).logits(reading.hidden)
        if within_vocabulary:
            logits = jnp.where(self._draftable(weights), logits, -jnp.inf)

        depths = jnp.arange(self.draft_length + 1)
        places = roots[..., None] + depths
        valid = places < lengths[:, None, None]
        parents = jnp.broadcast_to(jnp.maximum(depths - 1, 0), places.shape)
        chains = Tree(gather_rows(tokens, places), parents, valid, routes=None, depth=self.draft_length)
        before_root = jnp.where(roots[..., None] > 0, gather_rows(reading.features, roots - 1), 0)
        taught = valid & (depths < self.draft_length)
        examples = Examples(
            record=Record(chains, roots, before_root),
            target=jax.tree.map(lambda x: gather_rows(x, places), losses.Summary.of(logits)),
            drafted=None,
            importance=jnp.where(taught, self.drafter.depth_decay**depths, 0),
            on_path=taught,
        )

        # The drafter reads the text inside the gradient, so that what it caches is trained too.
        def replay(adapted: Weights, records: Record) -> Float[Array, "B S N V"]:
            transcript, seen = (
                Transcript(tokens, lengths, lengths),
                Observation(reading.features, 0 * lengths, lengths - 1),
            )
            # Without the barrier, XLA spends seconds folding attention over a cache of zeros.
            empty = jax.lax.optimization_barrier(self.drafter.empty(adapted, batch, width))
            state = self.drafter.observe(adapted, empty, transcript, seen)
            return self.drafter.replay(adapted, state, records)

        return jax.tree.map(lambda x: x.swapaxes(0, 1), examples), replay

    def _draftable(self, weights: Weights) -> Bool[Array, " V"]:
        vocabulary, offsets = self.target.config.vocab_size, weights.drafter_tensors.get("d2t")
        logits = jnp.zeros(self.drafter.model.config.vocab_size if offsets is None else len(offsets))
        return over(vocabulary, in_target_vocabulary(logits, offsets, vocabulary)) == 0
