"""Drafts with a smaller language model that shares the target's tokenizer."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tts_jax.drafters.base import Observation, Order, Proposal, TrainableDrafter, Weights
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache
from tts_jax.models.language_model import LanguageModel
from tts_jax.rows import gather_rows
from tts_jax.sampling import NO_TOKEN
from tts_jax.transcript import Transcript
from tts_jax.tree import Tree


class ModelState(NamedTuple):
    """The whole transcript as the drafter has read it, and its hidden state at the last token."""

    cache: Cache
    hidden: Float[Array, "B H"]


class Record(NamedTuple):
    tree: Tree
    root_position: Int[Array, " B"]


class _Drafts(NamedTuple):
    """K drafts that have been drawn as far as `depth`."""

    depth: Int[Array, ""]
    tokens: Int[Array, "B K L"]
    probs: Float[Array, "B K L V"]
    logits: Float[Array, "B K L V"]
    lengths: Int[Array, "B K"]
    confidence: Float[Array, "B K"]


@dataclasses.dataclass(frozen=True)
class ModelDrafter(TrainableDrafter):
    """Samples K independent drafts, token by token.

    Attributes:
        model: The drafter's structure.
        min_confidence: A draft ends early once the drafter gives it less probability than this.
            That saves steps on a CPU. On an accelerator, a loop of unknown length stalls the host.
    """

    model: LanguageModel
    min_confidence: float = 0.0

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
        counts = transcript.lengths - cache.lengths
        block = Block.from_text(transcript.window(cache.lengths, seen.features.shape[1]), cache)
        reading = self.model.bind(weights.drafter_tensors).read(block, cache)
        hidden = jnp.where(
            counts[:, None] > 0, gather_rows(reading.hidden, counts - 1), state.hidden
        )
        return ModelState(cache.append(reading.entries, counts), hidden)

    def propose(
        self, weights: Weights, state: ModelState, transcript: Transcript, order: Order
    ) -> tuple[ModelState, Proposal]:
        module = self.model.bind(weights.drafter_tensors)

        def read_and_draw(carry: tuple[Cache, _Drafts]) -> tuple[Cache, _Drafts]:
            cache, drafts = carry
            block, slots = _newest_tokens(drafts, cache)
            reading = module.read(block, cache)
            drafts = self._draw(drafts, module.logits(reading.hidden), order)
            return cache.write(reading.entries, slots), drafts

        def unfinished(carry: tuple[Cache, _Drafts]) -> Bool[Array, ""]:
            _, drafts = carry
            return (drafts.depth < order.length) & (
                self._growing(drafts) & order.live[:, None]
            ).any()

        root_logits = module.logits(state.hidden[:, None]).repeat(order.drafts, axis=1)
        carry = (state.cache, self._draw(_no_drafts(order), root_logits, order))
        if self.min_confidence > 0:
            cache, drafts = jax.lax.while_loop(unfinished, read_and_draw, carry)
        else:
            cache, drafts = jax.lax.fori_loop(1, order.length, lambda _, c: read_and_draw(c), carry)

        tokens = jnp.maximum(drafts.tokens, 0)
        tree = Tree.from_drafts(transcript.last_token(), tokens, drafts.lengths, "independent")
        probs, logits = (jax.lax.collapse(x, 1, 3) for x in (drafts.probs, drafts.logits))
        record = Record(tree, transcript.lengths - 1)
        return state._replace(cache=cache), Proposal(tree, probs, logits, record)

    def replay(
        self, weights: Weights, state: ModelState, records: Record
    ) -> Float[Array, "B S N-1 V"]:
        # All S trees go through one pass, each behind the prefix that it had when it was drafted.
        trees = records.tree
        batch, rounds, size = trees.tokens.shape
        ancestry = jax.vmap(lambda row: jax.scipy.linalg.block_diag(*row))(trees.ancestry())
        prefix_lengths = records.root_position.repeat(size, axis=1)
        tokens = trees.tokens.reshape(batch, -1)
        block = Block.after(tokens, prefix_lengths, ancestry, state.cache.capacity)

        module = self.model.bind(weights.drafter_tensors)
        parents = trees.parents[..., 1:] + size * jnp.arange(rounds)[:, None]
        hidden = gather_rows(module.read(block, state.cache).hidden, parents.reshape(batch, -1))
        return module.logits(hidden).reshape(batch, rounds, size - 1, -1)

    def _growing(self, drafts: _Drafts) -> Bool[Array, "B K"]:
        return drafts.confidence >= self.min_confidence

    def _draw(self, drafts: _Drafts, logits: Float[Array, "B K V"], order: Order) -> _Drafts:
        drawn = order.draw(logits, drafts.tokens, drafts.depth)
        chance = jnp.take_along_axis(jax.nn.softmax(drawn.logits), drawn.tokens[..., None], -1)
        return _Drafts(
            depth=drafts.depth + 1,
            tokens=drafts.tokens.at[:, :, drafts.depth].set(drawn.tokens),
            probs=drafts.probs.at[:, :, drafts.depth].set(drawn.probs),
            logits=drafts.logits.at[:, :, drafts.depth].set(drawn.logits),
            lengths=drafts.lengths + self._growing(drafts),
            confidence=drafts.confidence * chance[..., 0],
        )


def _no_drafts(order: Order) -> _Drafts:
    shape = (len(order.live), order.drafts)
    tokens = jnp.full((*shape, order.length), NO_TOKEN, jnp.int32)
    blank = jnp.zeros((*tokens.shape, order.vocabulary))
    return _Drafts(jnp.int32(0), tokens, blank, blank, jnp.zeros(shape, jnp.int32), jnp.ones(shape))


def _newest_tokens(drafts: _Drafts, cache: Cache) -> tuple[Block, Int[Array, "B K"]]:
    """The last token of each draft as a block, and the slots past the cache's length for them.

    The drafts' entries are interleaved there until the next `observe` writes over them.
    """
    count, read = drafts.tokens.shape[1], drafts.depth - 1
    lengths, draft = cache.lengths[:, None], jnp.arange(count)
    block = Block.after(
        drafts.tokens[:, :, read], lengths, jnp.eye(count, dtype=bool), cache.capacity
    )
    offsets = jnp.arange(cache.capacity) - lengths[..., None]
    own = (offsets < read * count) & (offsets % count == draft[:, None])
    block = block._replace(positions=block.positions + read, sees_cache=block.sees_cache | own)
    return block, lengths + read * count + draft
