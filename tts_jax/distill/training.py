"""One step of distillation, and the estimate of what it has gained."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from tts_jax.adapt import losses
from tts_jax.adapt.learner import Adapter, Examples, Learner
from tts_jax.adapt.losses import Summary
from tts_jax.adapt.parameters import FullWeights
from tts_jax.core.rows import gather_rows
from tts_jax.distill import optimizers, passes
from tts_jax.distill.lessons import Lesson
from tts_jax.drafters.base import Weights
from tts_jax.drafters.feedback import FeedbackDrafter
from tts_jax.drafters.model import ModelDrafter
from tts_jax.drafters.neural import NeuralDrafter
from tts_jax.models.network import HEAD, Tensors
from tts_jax.models.packing import Packing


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


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Trains `drafter` to draft `draft_length` tokens. `version` is that of the run's folder."""

    drafter: NeuralDrafter
    draft_length: int
    version: int

    @functools.cached_property
    def learner(self) -> Learner:
        optimizer, student = optimizers.adam, _Student()
        if isinstance(self.drafter, FeedbackDrafter) and self.version > 1:
            # The head is the target's, and has as many weights as all the rest.
            optimizer, student = optimizers.muon, _Student(frozen=(HEAD,))
        return Learner(optax.inject_hyperparams(optimizer)(learning_rate=0.0), student).for_drafter(
            self.drafter
        )

    @functools.partial(jax.jit, static_argnums=0, donate_argnames="adapter")
    def step(
        self, weights: Weights, adapter: Adapter, lesson: Lesson, learning_rate: Float[Array, ""]
    ) -> tuple[Adapter, Float[Array, ""]]:
        """Returns the mean loss too."""
        drafter = self.drafter
        if isinstance(drafter, FeedbackDrafter):
            drafts = passes.unrolled(drafter, lesson, self.draft_length)
        elif isinstance(drafter, ModelDrafter) and self.version > 1:
            drafts = passes.next_tokens(drafter, lesson)
        else:
            drafts = passes.from_roots(drafter, lesson, self.draft_length)

        target = jax.tree.map(lambda x: gather_rows(x, drafts.places), lesson.labels.target)
        target, share = _draftable(target, self.drafter, weights.drafter_tensors)
        importance = jnp.where(drafts.taught, share * drafter.depth_decay**drafts.depths, 0)
        examples = jax.tree.map(
            lambda x: x.swapaxes(0, 1), Examples(None, target, None, importance, drafts.taught)
        )
        optimizer = optax.tree.set(adapter.optimizer, learning_rate=jnp.full(1, learning_rate))
        adapter, info = self.learner.update(
            adapter._replace(optimizer=optimizer),
            weights,
            examples,
            lambda adapted, _: drafts.logits(adapted),
        )
        return adapter, info.loss.mean()

    @functools.partial(jax.jit, static_argnums=0)
    def acceptance_length(self, weights: Weights, adapter: Adapter, lesson: Lesson) -> Float[Array, ""]:
        """An estimate for one draft at temperature 1, from Σ min(p, q) along the true text."""
        drafts = passes.from_roots(self.drafter, lesson, self.draft_length)
        target = jax.tree.map(lambda x: gather_rows(x, drafts.places), lesson.labels.target)
        overlap = losses.overlap(target, drafts.logits(self.learner.attach(weights, adapter.served)))
        return 1 + jnp.where(drafts.taught, overlap, 0).cumprod(-1).sum(-1).mean()


def _draftable(
    target: Summary, drafter: NeuralDrafter, tensors: Tensors
) -> tuple[Summary, Float[Array, "..."]]:
    """The target's distribution within the drafter's vocabulary, and the probability that lies there."""
    size, columns = drafter.model.config.vocab_size, target.tokens
    if (offsets := tensors.get("d2t")) is not None:
        own = jnp.arange(len(offsets))
        columns, size = jnp.full(size, len(own)).at[own + offsets].set(own)[columns], len(own)
    probs = jnp.where(jnp.insert(columns < size, columns.shape[-1], True, axis=-1), target.probs, 0)
    share = probs.sum(-1)
    return Summary(columns, probs / jnp.where(share > 0, share, 1)[..., None]), share
