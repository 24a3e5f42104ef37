"""A tree growing level by level in K lanes, and when each lane ends.

In a row that samples, a lane is one independent draft. In a row that ranks, the lanes of a level
hold its K most promising paths, and the N most promising of all levels become the tree.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tts_jax import ops
from tts_jax.core.rows import gather_rows, where_rows
from tts_jax.core.sampling import Distribution
from tts_jax.core.tree import NO_LANE, NO_TOKEN, Grid, Tree, first_copies
from tts_jax.drafters.base import DraftRequest, Drawn, Proposal

_NO_NODE = -1.0


class Lanes(NamedTuple):
    """The path that each lane holds now.

    Attributes:
        tokens: Its tokens, and `NO_TOKEN` after its end.
        cells: The lane whose cell holds each of them. Copies share the first one's.
        promise: A guess at the chance that all of it is accepted.
        growing: Whether it will get another token.
    """

    tokens: Int[Array, "B K L"]
    cells: Int[Array, "B K L"]
    promise: Float[Array, "B K"]
    growing: Bool[Array, "B K"]


class Level(NamedTuple):
    """One depth's cells."""

    tokens: Int[Array, "B *L K"]
    parents: Int[Array, "B *L K"]
    promise: Float[Array, "B *L K"]


class Sources(NamedTuple):
    """The logits and the distribution that one depth's cells came from, by the lane of their parent."""

    logits: Float[Array, "B *L K V"]
    distribution: Distribution | None

    @classmethod
    def of(cls, drawn: Drawn) -> Self:
        return cls(drawn.logits, drawn.samples.distribution if drawn.samples else None)


class TreeBuilder(NamedTuple):
    """A tree that has been drawn as far as `depth`."""

    depth: Int[Array, ""]
    lanes: Lanes
    levels: Level

    @classmethod
    def blank(cls, request: DraftRequest) -> Self:
        """The root alone."""
        batch, (count, length, nodes, *_) = len(request.live), request.shape
        tokens = jnp.full((batch, count, length), NO_TOKEN, jnp.int32)
        growing = request.live[:, None] & (jnp.arange(count) < nodes)
        lanes = Lanes(tokens, jnp.zeros_like(tokens), jnp.ones(growing.shape), growing)
        cells = jnp.zeros((batch, length, count), jnp.int32)
        return cls(jnp.int32(0), lanes, Level(cells, cells, jnp.full(cells.shape, _NO_NODE, jnp.float32)))

    def draw(self, logits: Float[Array, "B K V"], request: DraftRequest) -> Drawn:
        """What may follow each lane's path, from the logits after it."""
        return request.draw(logits, self.lanes.tokens, self.lanes.cells[:, :, self.depth - 1], self.depth)

    def extend(self, drawn: Drawn, request: DraftRequest) -> Self:
        lanes, level = _next_level(self.lanes, self.depth, drawn, request)
        return self._replace(lanes=lanes)._add(level, request)

    def proposal(self, root: Int[Array, " B"], sources: Sources, request: DraftRequest) -> Proposal:
        levels, size = self.levels, 1 + request.shape.nodes
        grid = Grid(levels.tokens, levels.parents, _most_promising(levels.promise, request.shape.nodes))
        lanes = None
        if request.sampled is not None:
            routed = (self.lanes.tokens != NO_TOKEN) & request.sampled[:, None, None]
            lanes = jnp.where(routed, self.lanes.cells, NO_LANE)
        tree = jax.vmap(functools.partial(Tree.from_grid, size=size))(root, grid, lanes)

        cells = jax.vmap(lambda row: row.cells(size))(grid)
        count, length = request.shape[:2]
        below = jnp.where(cells < 0, 0, jnp.minimum(cells + count, count * length - 1))

        def by_node(values: Array) -> Array:
            return gather_rows(values.reshape(len(values), count * length, -1), below)

        logits, distribution = jax.tree.map(by_node, sources)
        return Proposal(tree, distribution, logits, passes=jnp.maximum(self.depth - 1, 0), cells=cells)

    def _add(self, level: Level, request: DraftRequest) -> Self:
        """Stores a level, and decides which lanes go on.

        The rules stay exact because a draft ends before its next token is drawn, never after.
        """
        levels = jax.tree.map(lambda held, new: held.at[:, self.depth].set(new), self.levels, level)
        lanes, shape = self.lanes, request.shape

        # A path's children can be among the N best only if it is among the N - 1 best.
        has_room = _most_promising(levels.promise, shape.nodes - 1)[:, self.depth]
        if request.sampled is not None:
            # Each draft that goes on may need a node of its own, so the most promising go first.
            spare_nodes = shape.nodes - (levels.promise != _NO_NODE).sum((1, 2))
            places = _places(lanes.promise)
            has_room = where_rows(request.sampled, places < spare_nodes[:, None], has_room)
        growing = lanes.growing & has_room & (self.depth + 1 < shape.length)
        if shape.min_gain:
            growing &= lanes.promise >= request.min_gain / 2
            gain = jnp.where(growing, jnp.maximum(level.promise, 0), 0).sum(-1, keepdims=True)
            growing &= gain >= request.min_gain
        return self._replace(depth=self.depth + 1, lanes=lanes._replace(growing=growing), levels=levels)


def _next_level(lanes: Lanes, depth: Array, drawn: Drawn, request: DraftRequest) -> tuple[Lanes, Level]:
    own, tips = jnp.arange(request.shape.drafts), lanes.cells[:, :, depth - 1]
    moved = _rank(lanes._replace(growing=lanes.growing & (tips == own)), depth, drawn)
    if request.sampled is not None:
        moved = where_rows(request.sampled, _sample(lanes, depth, drawn), moved)
    is_node = moved.growing & (moved.cells[:, :, depth] == own)
    parents = jnp.where(depth > 0, moved.cells[:, :, depth - 1], 0)
    promise = jnp.where(is_node, moved.promise, _NO_NODE)
    return moved, Level(moved.tokens[:, :, depth], parents, promise)


def _sample(lanes: Lanes, depth: Array, drawn: Drawn) -> Lanes:
    assert drawn.samples is not None
    tokens = lanes.tokens.at[:, :, depth].set(jnp.where(lanes.growing, drawn.samples.tokens, NO_TOKEN))
    cells = lanes.cells.at[:, :, depth].set(first_copies(tokens)[:, :, depth])
    promise = jnp.where(lanes.growing, lanes.promise * drawn.samples.promise, 0)
    return Lanes(tokens, cells, promise, lanes.growing)


def _rank(lanes: Lanes, depth: Array, drawn: Drawn) -> Lanes:
    batch, count, width = drawn.best.shape
    offered = lanes.growing[..., None] & (drawn.best_promise > 0)
    promise = jnp.where(offered, lanes.promise[..., None] * drawn.best_promise, _NO_NODE).reshape(batch, -1)
    # The drafter's own best path keeps the first lane, so a perfect drafter is always accepted.
    _, chosen = ops.largest(promise.at[:, 0].set(jnp.where(offered[:, 0, 0], 2, _NO_NODE)), count)
    promise, parents = gather_rows(promise, chosen), chosen // width
    tokens = gather_rows(drawn.best.reshape(batch, -1), chosen)
    return Lanes(
        tokens=gather_rows(lanes.tokens, parents).at[:, :, depth].set(tokens),
        cells=gather_rows(lanes.cells, parents).at[:, :, depth].set(jnp.arange(count)),
        promise=promise,
        growing=promise != _NO_NODE,
    )


def _most_promising(promise: Float[Array, "B L K"], count: int) -> Bool[Array, "B L K"]:
    """A tie goes to the shallower cell, so a parent is never passed over for its child."""
    places = _places(promise.reshape(len(promise), -1)).reshape(promise.shape)
    return (places < count) & (promise != _NO_NODE)


def _places(values: Float[Array, "B M"]) -> Int[Array, "B M"]:
    """Each value's place in descending order. Comparing all pairs is one kernel, where sorts are several."""
    mine, others, earlier = values[:, :, None], values[:, None], jnp.tri(values.shape[1], k=-1, dtype=bool)
    return ((others > mine) | ((others == mine) & earlier)).sum(-1)
