"""Drafts with a smaller language model that shares the target's tokenizer."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tts_jax.core.rows import gather_rows
from tts_jax.core.transcript import Transcript
from tts_jax.drafters import neural
from tts_jax.drafters.base import DraftRequest, Observation, Proposal, Weights
from tts_jax.drafters.growth import TreeBuilder
from tts_jax.drafters.neural import Memory, NeuralDrafter, Record
from tts_jax.models.block import Block
from tts_jax.models.cache import Entries


@dataclasses.dataclass(frozen=True)
class ModelDrafter(NeuralDrafter):
    """Grows a tree with a `LanguageModel`, one level in each pass."""

    def rewind(self, state: Memory, lengths: Int[Array, " B"]) -> Memory:
        """Unlike the others, it has read the root."""
        return super().rewind(state, lengths + (lengths > 0))

    def observe(self, weights: Weights, state: Memory, transcript: Transcript, seen: Observation) -> Memory:
        cache, width = state.cache, seen.features.shape[1]
        counts = jnp.minimum(transcript.lengths - cache.lengths, width)
        block = Block.from_text(transcript.window(cache.lengths, width), cache, counts)
        reading = self._bind(weights).read(block.within(self.window), cache)
        hidden = neural.latest(reading.hidden, counts, state.hidden)
        return state._replace(cache=cache.append(reading.entries, counts), hidden=hidden)

    def keep(
        self, state: Memory, seen: Observation, proposal: Proposal, path: Int[Array, "B L+1"]
    ) -> tuple[Memory, Observation]:
        """It has read each token that has a child, so the last accepted and the target's own are left."""
        assert proposal.cells is not None
        cells = gather_rows(proposal.cells, path[:, 1:])
        cache = state.cache.commit(proposal.scratch, cells, jnp.maximum(seen.counts - 2, 0))
        return state._replace(cache=cache), seen._replace(features=seen.features[:, :2])

    def propose(
        self, weights: Weights, state: Memory, transcript: Transcript, request: DraftRequest
    ) -> tuple[Memory, Proposal]:
        module, cache = self._bind(weights), state.cache

        def read(scratch: Entries, growth: TreeBuilder) -> tuple[Entries, Array]:
            reading = module.read(
                neural.newest_tokens(growth, cache).within(self.window), cache, earlier=scratch
            )
            return neural.with_level(scratch, reading.entries, growth), module.logits(reading.hidden)

        root_logits = module.logits(jnp.where(request.live[:, None], state.hidden, 0))
        scratch, growth, sources = neural.grow_tree(
            root_logits, read, neural.blank_scratch(cache, request), request
        )
        return state, neural.recorded(growth, sources, state, transcript, request)._replace(scratch=scratch)

    def replay(self, weights: Weights, state: Memory, records: Record) -> Float[Array, "B S N V"]:
        tree, module = records.tree, self._bind(weights)
        block = neural.side_by_side(tree.tokens, records.root_position, tree.ancestry(), tree.valid)
        hidden = module.read(block.within(self.window), state.cache).hidden
        return module.logits(hidden).reshape(*tree.tokens.shape, -1)
