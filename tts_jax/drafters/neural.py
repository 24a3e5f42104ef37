"""What the drafters with weights have in common: their state, their records and their loop."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tts_jax.drafters.base import Observation, Order, Proposal, TrainableDrafter, Weights
from tts_jax.drafters.growth import Growth
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache
from tts_jax.models.network import Network
from tts_jax.models.window import Window
from tts_jax.rows import gather_rows
from tts_jax.transcript import Transcript
from tts_jax.tree import Tree

_Carry = TypeVar("_Carry")


class Memory(NamedTuple):
    """What a drafter has read.

    Attributes:
        hidden: Its output at the root, if it has read that far.
        feature: The target's at the position before the root.
    """

    cache: Cache
    hidden: Float[Array, "B H"]
    feature: Float[Array, "B F"]


class Record(NamedTuple):
    """A proposal, or any other tree of continuations, and where it was rooted."""

    tree: Tree
    root_position: Int[Array, "B *S"]
    feature: Float[Array, "B *S F"]


@dataclasses.dataclass(frozen=True)
class NeuralDrafter(TrainableDrafter):
    """A drafter that runs `model`, and attends to at most the latest `window` positions."""

    model: Network[Any]
    _: dataclasses.KW_ONLY
    window: int | None = None
    features: tuple[int, ...] = ()

    @property
    def taps(self) -> tuple[int, ...]:
        return self.features

    def empty(self, weights: Weights, batch: int, capacity: int) -> Memory:
        cache = self.model.empty_cache(weights.drafter_tensors, batch, capacity)
        width = len(self.taps) * weights.target["model.norm.weight"].shape[0]
        return Memory(cache, jnp.zeros((batch, self.model.config.hidden_size)), jnp.zeros((batch, width)))

    def grow(self, state: Memory, capacity: int) -> Memory:
        return state._replace(cache=state.cache.resize(capacity))

    def rewind(self, state: Memory, lengths: Int[Array, " B"]) -> Memory:
        return Memory(state.cache.rewind(lengths - 1, {}), state.hidden, jnp.zeros_like(state.feature))

    def _bind(self, weights: Weights) -> Any:
        table = weights.target["model.embed_tokens.weight"]
        lent = {"embed_tokens.weight": table, "lm_head.weight": weights.target.get("lm_head.weight", table)}
        return self.model.bind(
            {name: lent[name] for name in self.model.borrowable} | {**weights.drafter_tensors}
        )

    def _window(self, spread: int) -> Window:
        return Window(self.window, spread)

    def _replay_window(self, records: Record) -> Window:
        return self._window(records.root_position.shape[1] * (records.tree.depth + 1))


def latest(values: Float[Array, "B W D"], counts: Int[Array, " B"], earlier: Float[Array, "B D"]) -> Array:
    """The last of the first `counts` values of each row, or the earlier one if there are none."""
    return jnp.where(counts[:, None] > 0, gather_rows(values, counts - 1), earlier)


def with_feature(state: Memory, seen: Observation) -> Memory:
    return state._replace(feature=latest(seen.features, seen.counts, state.feature))


def grow_tree(
    root_logits: Float[Array, "B V"],
    next_logits: Callable[[_Carry, Growth], tuple[_Carry, Float[Array, "B K V"]]],
    carry: _Carry,
    order: Order,
) -> tuple[_Carry, Growth]:
    """Draws level after level. `next_logits` gives those that follow each lane's path."""

    def level(pair: tuple[_Carry, Growth]) -> tuple[_Carry, Growth]:
        carry, logits = next_logits(*pair)
        return carry, pair[1].extend(logits, order)

    start = (carry, Growth.start(root_logits, order))
    if order.shape.min_gain:
        return jax.lax.while_loop(lambda pair: pair[1].lanes.growing.any(), level, start)
    return jax.lax.fori_loop(1, order.shape.length, lambda _, pair: level(pair), start)


def recorded(growth: Growth, state: Memory, transcript: Transcript, order: Order) -> Proposal:
    proposal = growth.proposal(transcript.last_token(), order)
    return proposal._replace(record=Record(proposal.tree, transcript.lengths - 1, state.feature))


def newest_tokens(growth: Growth, cache: Cache) -> tuple[Block, Int[Array, "B K"]]:
    """The last token of each lane as a block, and the slots past the cache's length for them.

    The cells' entries lie there, level by level, until the accepted ones are committed over them.
    """
    lanes, read = growth.lanes, growth.depth - 1
    lengths, count = cache.lengths[:, None], lanes.tokens.shape[1]
    block = Block.after(lanes.tokens[:, :, read], lengths, jnp.eye(count, dtype=bool), cache.capacity)
    level, lane = jnp.divmod(jnp.arange(cache.capacity) - lengths[..., None], count)
    on_path = (level < read) & (lane == jnp.take_along_axis(lanes.cells, level, axis=-1, mode="clip"))
    block = block._replace(positions=block.positions + read, sees_cache=block.sees_cache | on_path)
    return block, lengths + read * count + jnp.arange(count)


def side_by_side(
    tokens: Int[Array, "B S N"],
    prefix_lengths: Int[Array, "B S"],
    ancestry: Bool[Array, "#B #S N N"],
    cache: Cache,
) -> Block:
    """S blocks as one, each behind its own prefix of the cache and blind to the others."""
    batch, count, size = tokens.shape
    apart = jnp.eye(count, dtype=bool)[:, None, :, None] & ancestry[..., None, :]
    apart = apart.reshape(-1, count * size, count * size)
    return Block.after(tokens.reshape(batch, -1), prefix_lengths.repeat(size, axis=1), apart, cache.capacity)
