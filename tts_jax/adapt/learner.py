"""One optimiser step on the examples of S rounds."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from tts_jax.adapt.losses import Loss, Summary, kl, overlap
from tts_jax.adapt.parameters import FullWeights, LoRA, Parameterisation
from tts_jax.core.rows import where_rows
from tts_jax.drafters.base import Proposal, TrainableDrafter, Weights
from tts_jax.errors import InputError
from tts_jax.models.network import Tensors
from tts_jax.models.packing import Packing

Replay = Callable[[Weights, Any], Float[Array, "B S N V"]]


class Adapter(NamedTuple):
    """All that trains. Every array has a leading axis of adapters: 1, or B under scope "request".

    Attributes:
        parameters: The float32 masters.
        served: What the drafter reads: the masters now or, if pipelined, one update ago.
        optimizer: The optax state.
    """

    parameters: Tensors
    served: Tensors
    optimizer: optax.OptState


class Examples(NamedTuple):
    """What one round teaches. `update` takes S of these, stacked on a new leading axis.

    Attributes:
        record: The drafter's record of its proposal.
        target: p, the target's distribution at each drafted position.
        drafted: q°, the drafter's when it drafted; None if the loss has no use for it.
        importance: w, the weight of each position; 0 where there is nothing to learn.
        on_path: Whether the text really went through each position.
    """

    record: Any
    target: Summary
    drafted: Summary | None
    importance: Float[Array, "B N"]
    on_path: Bool[Array, "B N"]


class UpdateInfo(NamedTuple):
    """What an update found in each row, before its step.

    Attributes:
        loss: The objective.
        applied: Whether the step was taken with this row's examples.
        agreement: The sum of Σ min(p, q) over the positions that the text went through.
    """

    loss: Float[Array, " B"]
    applied: Bool[Array, " B"]
    agreement: Float[Array, " B"]


def clipped_adam(learning_rate: float) -> optax.GradientTransformation:
    """Adam with a short memory, since the text that is next resembles the latest examples most."""
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate, b1=0.5))


@dataclasses.dataclass(frozen=True)
class Learner:
    """Minimises Σ w [loss(p, q) + λ KL(q° ‖ q)] over the drafted positions, with Σ w = 1.

    Attributes:
        optimizer: Applied to each adapter apart. None serves the starting adapter unchanged.
        trains: Which weights train.
        loss: The first term.
        proximity: λ. It has a gradient only if the weights have moved since drafting.
        depth_decay: Gives w, in place of the drafter's own.
        scope: "run" shares one adapter between all rows; "request" gives each row a fresh one.
        pipelined: Whether an update is first used one period later, so that nothing waits for it.
        latest_only: Whether an update learns from the last of its rounds alone, as in the paper.
        packing: The drafter's, which a decoder fills in.
    """

    optimizer: optax.GradientTransformation | None = clipped_adam(LoRA.learning_rate)  # noqa: RUF009
    trains: Parameterisation = dataclasses.field(default_factory=LoRA)
    loss: Loss = kl
    proximity: float = 0.0
    depth_decay: float | None = None
    scope: Literal["run", "request"] = "run"
    pipelined: bool = False
    latest_only: bool = False
    packing: Packing | None = None

    def for_drafter(self, drafter: TrainableDrafter) -> Self:
        return dataclasses.replace(self, packing=drafter.packing)

    def init(self, weights: Weights, batch: int) -> Adapter:
        count = batch if self.scope == "request" else 1
        if count > 1 and isinstance(self.trains, FullWeights):
            raise InputError(f"full weights under scope 'request' need a batch of 1, not {batch}")
        start = weights.adapter or self.fresh(weights.drafter_tensors)
        parameters = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), start)
        optimizer = jax.vmap(self.optimizer.init)(parameters) if self.optimizer else ()
        return Adapter(parameters, self._serve(parameters, weights), optimizer)

    def fresh(self, tensors: Tensors) -> Tensors:
        """One adapter's parameters, under which the drafter with these tensors is unchanged."""
        return self.trains.fresh(tensors, self._packing)

    def attach(self, weights: Weights, served: Tensors) -> Weights:
        return weights._replace(drafter=self.trains.attach(served, weights.drafter_tensors))

    def examples(
        self,
        proposal: Proposal,
        target_logits: Float[Array, "B N V"],
        path: Int[Array, "B L+1"],
        live: Bool[Array, " B"],
        depth_decay: float,
    ) -> Examples:
        """Labels every drafted position, rejected or not, with the target's distribution there."""
        tree, draft_logits = proposal.tree, proposal.logits
        assert draft_logits is not None, "a trainable drafter returns its logits"
        decay = depth_decay if self.depth_decay is None else self.depth_decay
        drawn_from = tree.children().any(-1) & live[:, None]
        return Examples(
            record=proposal.record,
            target=Summary.of(jnp.where(jnp.isneginf(draft_logits), -jnp.inf, target_logits)),
            drafted=Summary.of(draft_logits) if self.proximity else None,
            importance=jnp.where(drawn_from, decay ** tree.depths(), 0),
            on_path=drawn_from & (path[..., None] == jnp.arange(drawn_from.shape[1])).any(1),
        )

    def objective(
        self, parameters: Tensors, weights: Weights, examples: Examples, replay: Replay
    ) -> tuple[Float[Array, " B"], Float[Array, " B"]]:
        """Each row's loss and agreement on S rounds of examples, under these parameters."""
        examples = jax.tree.map(lambda x: x.swapaxes(0, 1), examples)
        served = self._serve(parameters, weights)
        logits = replay(self.attach(weights, served), examples.record)
        losses = self.loss(examples.target, logits)
        if examples.drafted is not None:
            losses += self.proximity * kl(examples.drafted, logits)
        total = examples.importance.sum((1, 2))
        agreement = jnp.where(examples.on_path, overlap(examples.target, logits), 0).sum((1, 2))
        return (examples.importance * losses).sum((1, 2)) / jnp.where(total > 0, total, 1), agreement

    def update(
        self, adapter: Adapter, weights: Weights, examples: Examples, replay: Replay
    ) -> tuple[Adapter, UpdateInfo]:
        """Steps each adapter that has examples, unless its result is not finite."""
        optimizer = self.optimizer
        assert optimizer is not None, "a frozen adapter has no update"
        if self.latest_only:
            examples = jax.tree.map(lambda x: x[-1:], examples)
        taught = (examples.importance > 0).any((0, 2))
        shared = self.scope == "run"

        def mean_loss(parameters: Tensors) -> tuple[Array, tuple[Array, Array]]:
            losses, agreement = self.objective(parameters, weights, examples, replay)
            return losses.sum() / (jnp.maximum(taught.sum(), 1) if shared else 1), (losses, agreement)

        @jax.vmap
        def descend(gradient: Tensors, state: optax.OptState, parameters: Tensors) -> tuple[Any, Array]:
            changes, state = optimizer.update(gradient, state, parameters)
            stepped = (optax.apply_updates(parameters, changes), state)
            # Stacked, since XLA would copy a chain of additions into every array's selection.
            return stepped, jnp.isfinite(jnp.stack([x.sum() for x in jax.tree.leaves(stepped)])).all()

        gradient, (losses, agreement) = jax.grad(mean_loss, has_aux=True)(adapter.parameters)
        stepped, finite = descend(gradient, adapter.optimizer, adapter.parameters)
        applied = finite & (taught.any() if shared else taught)
        parameters, state = where_rows(applied, stepped, (adapter.parameters, adapter.optimizer))

        published = adapter.parameters if self.pipelined else parameters
        served = self._serve(published, weights)
        return Adapter(parameters, served, state), UpdateInfo(losses, applied & taught, agreement)

    @property
    def _packing(self) -> Packing:
        assert self.packing is not None, "a learner needs `for_drafter`, which a decoder calls"
        return self.packing

    def _serve(self, parameters: Tensors, weights: Weights) -> Tensors:
        return self.trains.serve(parameters, weights.drafter_tensors, self._packing)


@functools.partial(jax.jit, static_argnames=("learner", "batch"))
def fresh_adapter(weights: Weights, *, learner: Learner, batch: int) -> Adapter:
    return learner.init(weights, batch)
