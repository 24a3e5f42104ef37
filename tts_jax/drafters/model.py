"""Drafts with a smaller language model that shares the target's tokenizer."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tts_jax.drafters import neural
from tts_jax.drafters.base import Observation, Order, Proposal, Weights
from tts_jax.drafters.growth import Growth
from tts_jax.drafters.neural import Memory, NeuralDrafter, Record
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache
from tts_jax.rows import gather_rows
from tts_jax.transcript import Transcript


@dataclasses.dataclass(frozen=True)
class ModelDrafter(NeuralDrafter):
    """Grows a tree with a `LanguageModel`, one level in each pass."""

    @property
    def depth_decay(self) -> float:
        return 0.8

    def rewind(self, state: Memory, lengths: Int[Array, " B"]) -> Memory:
        """Unlike the others, it has read the root."""
        return super().rewind(state, lengths + (lengths > 0))

    def observe(self, weights: Weights, state: Memory, transcript: Transcript, seen: Observation) -> Memory:
        cache, width = state.cache, seen.features.shape[1]
        counts = jnp.minimum(transcript.lengths - cache.lengths, width)
        block = Block.from_text(transcript.window(cache.lengths, width), cache)
        reading = self._bind(weights).read(block, cache, window=self._window(0))
        hidden = neural.latest(reading.hidden, counts, state.hidden)
        return state._replace(cache=cache.append(reading.entries, counts), hidden=hidden)

    def keep(
        self, state: Memory, seen: Observation, proposal: Proposal, path: Int[Array, "B L+1"]
    ) -> tuple[Memory, Observation]:
        """It has read every level but the last, so at most that token and the target's own are left."""
        assert proposal.cells is not None
        cache = state.cache
        slots = cache.lengths[:, None] + gather_rows(proposal.cells, path[:, 1:])
        cache = cache.commit(cache.layers, slots, jnp.clip(seen.counts - 1, 0, proposal.passes))
        return state._replace(cache=cache), seen._replace(features=seen.features[:, :2])

    def propose(
        self, weights: Weights, state: Memory, transcript: Transcript, order: Order
    ) -> tuple[Memory, Proposal]:
        module, window = self._bind(weights), self._window(order.shape.drafts * order.shape.length)

        def read(cache: Cache, growth: Growth) -> tuple[Cache, Array]:
            block, slots = neural.newest_tokens(growth, cache)
            reading = module.read(block, cache, window=window)
            return cache.write(reading.entries, slots), module.logits(reading.hidden)

        cache, growth = neural.grow_tree(module.logits(state.hidden[:, None])[:, 0], read, state.cache, order)
        return state._replace(cache=cache), neural.recorded(growth, state, transcript, order)

    def replay(self, weights: Weights, state: Memory, records: Record) -> Float[Array, "B S N V"]:
        tree, module = records.tree, self._bind(weights)
        block = neural.side_by_side(tree.tokens, records.root_position, tree.ancestry(), state.cache)
        hidden = module.read(block, state.cache, window=self._replay_window(records)).hidden
        return module.logits(hidden).reshape(*tree.tokens.shape, -1)
