"""Drafts with a smaller language model that shares the target's tokenizer."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tts_jax.drafters.base import Observation, Order, Proposal, TrainableDrafter, Weights
from tts_jax.drafters.growth import Growth
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache
from tts_jax.models.language_model import LanguageModel
from tts_jax.rows import gather_rows
from tts_jax.transcript import Transcript
from tts_jax.tree import Tree


class ModelState(NamedTuple):
    """The transcript as far as the drafter has read it, and its hidden state at the last token."""

    cache: Cache
    hidden: Float[Array, "B H"]


class Record(NamedTuple):
    tree: Tree
    root_position: Int[Array, " B"]


@dataclasses.dataclass(frozen=True)
class ModelDrafter(TrainableDrafter):
    """Grows a tree with `model`, one level in each pass."""

    model: LanguageModel

    @property
    def depth_decay(self) -> float:
        return 0.8

    def empty(self, weights: Weights, batch: int, capacity: int) -> ModelState:
        cache = self.model.empty_cache(weights.drafter_tensors, batch, capacity)
        return ModelState(cache, jnp.zeros((batch, self.model.config.hidden_size)))

    def grow(self, state: ModelState, capacity: int) -> ModelState:
        return state._replace(cache=state.cache.grow(capacity))

    def observe(
        self, weights: Weights, state: ModelState, transcript: Transcript, seen: Observation
    ) -> ModelState:
        cache = state.cache
        width = seen.features.shape[1]
        counts = jnp.minimum(transcript.lengths - cache.lengths, width)
        block = Block.from_text(transcript.window(cache.lengths, width), cache)
        reading = self.model.bind(weights.drafter_tensors).read(block, cache)
        hidden = jnp.where(counts[:, None] > 0, gather_rows(reading.hidden, counts - 1), state.hidden)
        return ModelState(cache.append(reading.entries, counts), hidden)

    def propose(
        self, weights: Weights, state: ModelState, transcript: Transcript, order: Order
    ) -> tuple[ModelState, Proposal]:
        module = self.model.bind(weights.drafter_tensors)

        def read_and_draw(carry: tuple[Cache, Growth]) -> tuple[Cache, Growth]:
            cache, growth = carry
            block, slots = _newest_tokens(growth, cache)
            reading = module.read(block, cache)
            return cache.write(reading.entries, slots), growth.extend(module.logits(reading.hidden), order)

        carry = (state.cache, Growth.start(module.logits(state.hidden[:, None])[:, 0], order))
        if order.shape.min_gain:
            cache, growth = jax.lax.while_loop(lambda c: c[1].lanes.growing.any(), read_and_draw, carry)
        else:
            cache, growth = jax.lax.fori_loop(1, order.shape.length, lambda _, c: read_and_draw(c), carry)

        proposal = growth.proposal(transcript.last_token(), order)
        record = Record(proposal.tree, transcript.lengths - 1)
        return state._replace(cache=cache), proposal._replace(record=record)

    def replay(self, weights: Weights, state: ModelState, records: Record) -> Float[Array, "B S N V"]:
        # All S trees go through one pass, each behind the prefix that it had when it was drafted.
        batch, rounds, size = records.tree.tokens.shape
        ancestry = jax.vmap(lambda row: jax.scipy.linalg.block_diag(*row))(records.tree.ancestry())
        prefix_lengths = records.root_position.repeat(size, axis=1)
        block = Block.after(
            records.tree.tokens.reshape(batch, -1), prefix_lengths, ancestry, state.cache.capacity
        )
        module = self.model.bind(weights.drafter_tensors)
        return module.logits(module.read(block, state.cache).hidden).reshape(batch, rounds, size, -1)


def _newest_tokens(growth: Growth, cache: Cache) -> tuple[Block, Int[Array, "B K"]]:
    """The last token of each lane as a block, and the slots past the cache's length for them.

    The cells' entries lie there, level by level, until the next `observe` writes over them.
    """
    lanes, read = growth.lanes, growth.depth - 1
    lengths, count = cache.lengths[:, None], lanes.tokens.shape[1]
    block = Block.after(lanes.tokens[:, :, read], lengths, jnp.eye(count, dtype=bool), cache.capacity)
    level, lane = jnp.divmod(jnp.arange(cache.capacity) - lengths[..., None], count)
    on_path = (level < read) & (lane == jnp.take_along_axis(lanes.cells, level, axis=-1, mode="clip"))
    block = block._replace(positions=block.positions + read, sees_cache=block.sees_cache | on_path)
    return block, lengths + read * count + jnp.arange(count)
