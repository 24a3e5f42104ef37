"""Drafters that guess every position of a draft in one pass, such as DFlash and PARD."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tts_jax import ops
from tts_jax.core.rows import gather_rows
from tts_jax.core.transcript import Transcript
from tts_jax.core.tree import NO_TOKEN, Tree
from tts_jax.drafters import neural
from tts_jax.drafters.base import DraftRequest, Proposal, Weights, over
from tts_jax.drafters.growth import Sources, TreeBuilder
from tts_jax.drafters.neural import Memory, NeuralDrafter, Record
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache


@dataclasses.dataclass(frozen=True)
class ParallelDrafter(NeuralDrafter):
    """Its cache ends before the root, which it reads together with a run of masks."""

    def propose(
        self, weights: Weights, state: Memory, transcript: Transcript, request: DraftRequest
    ) -> tuple[Memory, Proposal]:
        module, root = self._bind(weights), transcript.last_token()[:, None]
        roots = (root, transcript.lengths[:, None] - 1, state.feature[:, None])
        hidden = self._guess(module, state.cache, *roots, request.shape.length, request.live[:, None])[:, 0]
        logits = module.logits(hidden)

        def after(previous: Int[Array, "B K"], depth: Array | int) -> Float[Array, "B K V"]:
            rows = (x[:, depth, None].repeat(previous.shape[1], axis=1) for x in (logits, hidden))
            return self._given_previous(module, *rows, previous=previous, drawing=True)

        def look_up(_: None, growth: TreeBuilder) -> tuple[None, Array]:
            return None, after(growth.lanes.tokens[:, :, growth.depth - 1], growth.depth)

        if self._reads_previous(module):
            _, growth, sources = neural.grow_tree(after(root, 0)[:, 0], look_up, None, request)
        else:
            every_level = self._given_previous(module, logits, hidden, previous=root, drawing=True)
            growth, sources = _grow_at_once(every_level, request)
        proposal = neural.recorded(growth, sources, state, transcript, request)
        by_node = self._by_node(module, logits, hidden, proposal.tree)
        return state, proposal._replace(logits=over(request.vocabulary, by_node))

    def replay(self, weights: Weights, state: Memory, records: Record) -> Float[Array, "B S N V"]:
        module, tree = self._bind(weights), records.tree
        roots = (tree.tokens[..., 0], records.root_position, records.feature)
        hidden = self._guess(module, state.cache, *roots, tree.depth, tree.valid[..., 0])
        hidden, flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (hidden, tree))
        return self._by_node(module, module.logits(hidden), hidden, flat).reshape(*tree.tokens.shape, -1)

    @abc.abstractmethod
    def _guess(
        self,
        module: Any,
        cache: Cache,
        roots: Int[Array, "B S"],
        positions: Int[Array, "B S"],
        features: Float[Array, "B S F"],
        length: int,
        real: Bool[Array, "B S"],
    ) -> Float[Array, "B S L H"]:
        """The head's input for each of the `length` tokens after each `real` root."""

    def _reads_previous(self, module: Any) -> bool:
        """Whether a position's logits depend on the token before it."""
        return False

    def _given_previous(self, module: Any, *rows: Array, previous: Int[Array, "B N"], drawing: bool) -> Array:
        """Logits, from those of a position and its hidden state, once the token before it is known."""
        return rows[0]

    def _by_node(
        self, module: Any, logits: Float[Array, "B L V"], hidden: Float[Array, "B L H"], tree: Tree
    ) -> Float[Array, "B N V"]:
        depths = jnp.minimum(tree.depths(), tree.depth - 1)
        rows = (gather_rows(x, depths) for x in (logits, hidden))
        return self._given_previous(module, *rows, previous=tree.tokens, drawing=False)


def _grow_at_once(logits: Float[Array, "B L V"], request: DraftRequest) -> tuple[TreeBuilder, Sources]:
    """Filters and samples every level together. Only the choice among the draws goes level by level."""
    batch, (count, length, *_) = len(logits), request.shape
    depths = jnp.arange(length)
    # Penalties count the tokens before a level, and the likeliest stand for those of every lane.
    paths = jnp.where(depths < depths[:, None], logits.argmax(-1)[:, None], NO_TOKEN)
    drawn = request.draw(logits, paths, jnp.tile(depths.repeat(count), (batch, 1)), depths)
    drawn = jax.tree.map(lambda x: x.reshape(batch, length, count, *x.shape[2:]), drawn)

    levels = jax.tree.map(lambda x: x.swapaxes(0, 1), drawn)
    growth, _ = ops.scan(
        lambda growth, level: (growth.extend(level, request), None), TreeBuilder.blank(request), levels
    )
    return growth, Sources.of(drawn)


def masked(
    roots: Int[Array, "B S"], positions: Int[Array, "B S"], mask: int, size: int, real: Bool[Array, "B S"]
) -> Block:
    tokens = jnp.where(jnp.arange(size) == 0, roots[..., None], mask)
    return neural.side_by_side(tokens, positions, jnp.tri(size, dtype=bool), real[..., None].repeat(size, -1))
