"""What the drafters with weights have in common: their state, their records and their loop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tts_jax.core.rows import gather_rows
from tts_jax.core.transcript import Transcript
from tts_jax.core.tree import Tree
from tts_jax.drafters.base import DraftRequest, Observation, Proposal, TrainableDrafter, Weights
from tts_jax.drafters.growth import Sources, TreeBuilder
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache, Entries
from tts_jax.models.network import Network
from tts_jax.models.packing import Packing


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

    @property
    def packing(self) -> Packing:
        return self.model.packing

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


def latest(values: Float[Array, "B W D"], counts: Int[Array, " B"], earlier: Float[Array, "B D"]) -> Array:
    """The last of the first `counts` values of each row, or the earlier one if there are none."""
    return jnp.where(counts[:, None] > 0, gather_rows(values, counts - 1), earlier)


def with_feature(state: Memory, seen: Observation) -> Memory:
    return state._replace(feature=latest(seen.features, seen.counts, state.feature))


def grow_tree[Carry](
    root_logits: Float[Array, "B V"],
    next_logits: Callable[[Carry, TreeBuilder], tuple[Carry, Float[Array, "B K V"]]],
    carry: Carry,
    request: DraftRequest,
) -> tuple[Carry, TreeBuilder, Sources]:
    """Draws level after level. `next_logits` gives those that follow each lane's path."""
    first, blank = root_logits[:, None].repeat(request.shape.drafts, axis=1), TreeBuilder.blank(request)
    room = jax.tree.map(
        lambda x: jnp.zeros((len(x), request.shape.length, *x.shape[1:]), x.dtype),
        jax.eval_shape(lambda: Sources.of(blank.draw(first, request))),
    )

    def at_root(carry: Carry, _: TreeBuilder) -> tuple[Carry, Array]:
        return carry, first

    def at_any_depth(carry: Carry, growth: TreeBuilder) -> tuple[Carry, Array]:
        return jax.lax.cond(growth.depth > 0, next_logits, at_root, carry, growth)

    def level(
        read: Callable[..., Any], grown: tuple[Carry, TreeBuilder, Sources]
    ) -> tuple[Carry, TreeBuilder, Sources]:
        carry, growth, sources = grown
        carry, logits = read(carry, growth)
        drawn = growth.draw(logits, request)
        sources = jax.tree.map(
            lambda held, new: held.at[:, growth.depth].set(new), sources, Sources.of(drawn)
        )
        return carry, growth.extend(drawn, request), sources

    start = (carry, blank, room)
    if request.shape.min_gain:
        # The host decides each step of this loop anyway, and drawing is then compiled only once.
        step = functools.partial(level, at_any_depth)
        return jax.lax.while_loop(lambda grown: grown[1].lanes.growing.any(), step, start)
    return jax.lax.fori_loop(
        1, request.shape.length, lambda _, grown: level(next_logits, grown), level(at_root, start)
    )


def recorded(
    growth: TreeBuilder, sources: Sources, state: Memory, transcript: Transcript, request: DraftRequest
) -> Proposal:
    proposal = growth.proposal(transcript.last_token(), sources, request)
    return proposal._replace(record=Record(proposal.tree, transcript.lengths - 1, state.feature))


def blank_scratch(cache: Cache, request: DraftRequest) -> Entries:
    """Room for the entries of each cell that is read, level by level. The last level never is."""
    return cache.blank_entries(request.shape.drafts * max(request.shape.length - 1, 1))


def newest_tokens(growth: TreeBuilder, cache: Cache) -> Block:
    """The last token of each lane, behind its ancestors in the scratch entries.

    A cell that no growing lane goes on from is padding.
    """
    lanes, read = growth.lanes, growth.depth - 1
    batch, count, length = lanes.tokens.shape
    levels, own = jnp.arange(max(length - 1, 1)), jnp.arange(count)
    ancestors = (lanes.cells[:, :, : levels.size, None] == own) & (levels < read)[:, None]
    needed = ((lanes.cells[:, :, read, None] == own) & lanes.growing[..., None]).any(1)
    return behind(
        lanes.tokens[:, :, read], cache.lengths[:, None], ancestors.reshape(batch, count, -1), needed
    )


def behind(
    tokens: Int[Array, "B N"],
    prefix_lengths: Int[Array, "B #N"],
    ancestors: Bool[Array, "B N M"],
    real: Bool[Array, "B N"],
) -> Block:
    """Tokens of one level, whose ancestors are all in the cache or among M earlier entries."""
    batch, size = tokens.shape
    itself = jnp.broadcast_to(jnp.eye(size, dtype=bool), (batch, size, size))
    return Block.after(tokens, prefix_lengths, jnp.concatenate([ancestors, itself], axis=-1), real)


def with_level(scratch: Entries, fresh: Entries, growth: TreeBuilder) -> Entries:
    """Stores the entries of the newest tokens."""
    start = (growth.depth - 1) * growth.lanes.tokens.shape[1]
    return jax.tree.map(
        lambda held, new: jax.lax.dynamic_update_slice_in_dim(held, new, start, 2), scratch, fresh
    )


def side_by_side(
    tokens: Int[Array, "B S N"],
    prefix_lengths: Int[Array, "B S"],
    ancestry: Bool[Array, "#B #S N N"],
    real: Bool[Array, "B S N"],
) -> Block:
    """S blocks as one, each behind its own prefix of the cache and blind to the others."""
    batch, count, size = tokens.shape
    apart = jnp.eye(count, dtype=bool)[:, None, :, None] & ancestry[..., None, :]
    apart = apart.reshape(-1, count * size, count * size)
    return Block.after(
        tokens.reshape(batch, -1), prefix_lengths.repeat(size, axis=1), apart, real.reshape(batch, -1)
    )
