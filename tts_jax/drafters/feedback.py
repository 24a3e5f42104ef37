"""Drafters of one layer that starts from the target's feature, and then feeds on its own output."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tts_jax.core.rows import gather_rows
from tts_jax.core.transcript import Transcript
from tts_jax.drafters import neural
from tts_jax.drafters.base import DraftRequest, Observation, Proposal, Weights
from tts_jax.drafters.growth import TreeBuilder
from tts_jax.drafters.neural import Memory, NeuralDrafter, Record
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache, Entries


class FeedbackLayer(Protocol):
    """What the loop needs of a module, such as EAGLE-3's or a multi-token prediction head."""

    def from_features(self, features: Float[Array, "B N F"]) -> Float[Array, "B N H"]: ...

    def from_output(self, output: Float[Array, "B N H"]) -> Float[Array, "B N H"]: ...

    def step(
        self, hidden: Float[Array, "B N H"], block: Block, cache: Cache, earlier: Entries | None = None
    ) -> tuple[Float[Array, "B N H"], Entries]:
        """Pairs `hidden` with the block's tokens. It attends to `earlier` entries too."""

    def logits(self, output: Float[Array, "B N H"]) -> Float[Array, "B N V"]: ...


@dataclasses.dataclass(frozen=True)
class FeedbackDrafter(NeuralDrafter):
    """Entry j pairs the feature of position j with the token after it.

    Entries made while drafting are never kept: accepted tokens are read again with true features.
    """

    @property
    def depth_decay(self) -> float:
        return 0.8

    def observe(self, weights: Weights, state: Memory, transcript: Transcript, seen: Observation) -> Memory:
        module: FeedbackLayer = self._bind(weights)
        cache = state.cache
        block = Block.from_text(
            transcript.window(cache.lengths + 1, seen.features.shape[1]), cache, seen.counts
        )
        output, fresh = module.step(
            module.from_features(block.zero_padding(seen.features)), block.within(self.window), cache
        )
        hidden = neural.latest(output, seen.counts, state.hidden)
        return neural.with_feature(state, seen)._replace(
            cache=cache.append(fresh, seen.counts), hidden=hidden
        )

    def propose(
        self, weights: Weights, state: Memory, transcript: Transcript, request: DraftRequest
    ) -> tuple[Memory, Proposal]:
        module: FeedbackLayer = self._bind(weights)

        def read(carry: tuple[Entries, Array], growth: TreeBuilder) -> tuple[tuple[Entries, Array], Array]:
            scratch, outputs = carry
            block = neural.newest_tokens(growth, state.cache).within(self.window)
            hidden = module.from_output(gather_rows(outputs, growth.levels.parents[:, growth.depth - 1]))
            outputs, fresh = module.step(hidden, block, state.cache, scratch)
            return (neural.with_level(scratch, fresh, growth), outputs), module.logits(outputs)

        root = jnp.where(request.live[:, None], state.hidden, 0)[:, None]
        carry = (neural.blank_scratch(state.cache, request), root.repeat(request.shape.drafts, axis=1))
        _, growth, sources = neural.grow_tree(module.logits(root)[:, 0], read, carry, request)
        return state, neural.recorded(growth, sources, state, transcript, request)

    def replay(self, weights: Weights, state: Memory, records: Record) -> Float[Array, "B S N V"]:
        """Runs all S trees a level at a time, since a node's input is its parent's output."""
        module: FeedbackLayer = self._bind(weights)
        tree, cache = records.tree, state.cache
        batch, count, size = tree.tokens.shape
        whole = neural.side_by_side(tree.tokens, records.root_position - 1, tree.ancestry(), tree.valid)
        prefixes = (records.root_position - 1).repeat(size, axis=1)
        first_nodes = size * jnp.arange(count)[:, None]
        parents = (tree.parents + first_nodes).reshape(batch, -1)
        from_features = module.from_features(records.feature).repeat(tree.width, axis=1)
        rows = jnp.arange(batch)[:, None]

        def read_level(carry: tuple[Array, Entries], depth: Array) -> tuple[tuple[Array, Entries], None]:
            outputs, entries = carry
            nodes = (tree.level(depth, absent=count * size) + first_nodes).reshape(batch, -1)
            tokens, prefix_lengths, ancestry = (
                gather_rows(x, nodes) for x in (whole.tokens, prefixes, whole.dense)
            )
            ancestors = ancestry & (jnp.arange(count * size) != nodes[..., None])
            block = neural.behind(tokens, prefix_lengths, ancestors, real=nodes < count * size)
            fed_back = module.from_output(gather_rows(outputs, gather_rows(parents, nodes)))
            hidden = jnp.where(depth == 0, from_features, fed_back)
            output, fresh = module.step(hidden, block.within(self.window), cache, entries)
            entries = jax.tree.map(
                lambda held, new: held.at[:, rows, nodes].set(new, mode="drop"), entries, fresh
            )
            return (outputs.at[rows, nodes].set(output, mode="drop"), entries), None

        blank = (jnp.zeros((batch, count * size, from_features.shape[-1])), cache.blank_entries(count * size))
        (outputs, _), _ = jax.lax.scan(read_level, blank, jnp.arange(tree.depth))
        return module.logits(outputs).reshape(batch, count, size, -1)
