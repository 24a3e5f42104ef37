"""The draft tree, the one shape in which tokens reach the target.

Shapes throughout the package: B rows in a batch, N nodes in a tree or block, K drafts of L tokens,
V tokens in the vocabulary, T slots in a cache, H hidden units, S rounds between two updates.
"""

from typing import Literal, NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, Shaped

NO_TOKEN = NO_LANE = -1


class Grid(NamedTuple):
    """One row's candidates, as K lanes at each of L depths.

    Attributes:
        tokens: The token in each cell.
        parents: The lane, one level up, that each cell continues.
        kept: The cells that become nodes. The parent of one is another.
    """

    tokens: Int[Array, "L K"]
    parents: Int[Array, "L K"]
    kept: Bool[Array, "L K"]

    def cells(self, size: int) -> Int[Array, " N"]:
        """The flat index of each node's cell; -1 for the root and for nodes that are not valid."""
        return jnp.append(-1, jnp.flatnonzero(self.kept, size=size - 1, fill_value=-1))


@struct.dataclass
class Tree:
    """Candidate continuations of each row. Node 0, the root, is the last committed token.

    Attributes:
        tokens: The token at each node.
        parents: Each node's parent, which comes before it. The root is its own parent.
        valid: False at nodes that only fill the fixed shape.
        routes: For drafts that were sampled independently, the nodes along each one from the root,
            and 0 after its end. None for tokens that were chosen in any other way.
        depth: The most tokens on any path below the root.
        width: The most nodes at any one depth.
    """

    tokens: Int[Array, "*B N"]
    parents: Int[Array, "*B N"]
    valid: Bool[Array, "*B N"]
    routes: Int[Array, "*B K L+1"] | None
    depth: int = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False, default=1)

    @classmethod
    def from_drafts(
        cls, root: Int[Array, ""], drafts: Int[Array, "K L"], lengths: Int[Array, " K"], size: int
    ) -> Self:
        """Merges one row's drafts where they share a prefix. `size` nodes must be enough."""
        drafted = jnp.arange(drafts.shape[1]) < lengths[:, None]
        drafts = jnp.where(drafted, drafts, NO_TOKEN)
        lanes = first_copies(drafts)
        grid = Grid(
            tokens=drafts.T,
            parents=jnp.roll(lanes, 1, axis=1).T,
            kept=(drafted & (lanes == jnp.arange(len(drafts))[:, None])).T,
        )
        return cls.from_grid(root, grid, jnp.where(drafted, lanes, NO_LANE), size)

    @classmethod
    def from_grid(cls, root: Int[Array, ""], grid: Grid, lanes: Int[Array, "K L"] | None, size: int) -> Self:
        """Numbers one row's kept cells, level by level.

        For independent drafts, `lanes` says in which cell each of their tokens is, or is `NO_LANE`.
        """
        depth, width = len(grid.tokens), min(grid.tokens.shape[1], size)
        numbers = grid.kept.cumsum().reshape(grid.kept.shape)
        parents = jnp.take_along_axis(jnp.pad(numbers, ((1, 0), (0, 0)))[:-1], grid.parents, axis=1)
        routes = None
        if lanes is not None:
            routes = jnp.where(lanes == NO_LANE, 0, numbers[jnp.arange(depth), lanes])
            routes = jnp.pad(routes, ((0, 0), (1, 0)))
        cells, valid = grid.cells(size), jnp.arange(size) <= grid.kept.sum()
        drafted = valid.at[0].set(False)
        return cls(
            tokens=jnp.where(drafted, grid.tokens.ravel()[cells], root).astype(jnp.int32),
            parents=jnp.where(drafted, parents.ravel()[cells], 0),
            valid=valid,
            routes=routes,
            depth=depth,
            width=width,
        )

    @property
    def drafts(self) -> int:
        assert self.routes is not None, "only independent drafts have routes"
        return self.routes.shape[-2]

    @property
    def kind(self) -> Literal["independent", "ranked"]:
        """Any rule can verify independent drafts. A ranked tree can only be matched."""
        return "ranked" if self.routes is None else "independent"

    def ancestry(self) -> Bool[Array, "*B N N"]:
        """Whether node j is node i or one of its ancestors, at [i, j]."""
        size = self.parents.shape[-1]
        reached = jnp.broadcast_to(jnp.eye(size, dtype=bool), (*self.parents.shape, size))
        jump = self.parents
        for _ in range(self.depth.bit_length()):
            reached |= jnp.take_along_axis(reached, jump[..., None], axis=-2)
            jump = jnp.take_along_axis(jump, jump, axis=-1)
        return reached

    def depths(self) -> Int[Array, "*B N"]:
        return self.ancestry().sum(-1) - 1

    def level(self, depth: Int[Array, ""], absent: int) -> Int[Array, "*B width"]:
        """The valid nodes at one depth, padded with `absent`."""
        here = self.valid & (self.depths() == depth)
        order = jnp.argsort(~here, axis=-1)[..., : self.width]
        return jnp.where(jnp.take_along_axis(here, order, axis=-1), order, absent)

    def children(self) -> Bool[Array, "*B N N"]:
        """Whether node j is a valid child of node i, at [i, j]."""
        nodes = jnp.arange(self.parents.shape[-1])
        return (self.parents[..., None, :] == nodes[:, None]) & (self.valid & (nodes > 0))[..., None, :]

    def elder_siblings(self) -> Bool[Array, "N N"]:
        """Whether node j comes before node i among the children of one parent, at [i, j]."""
        nodes = jnp.arange(self.parents.size)
        return self.children()[self.parents] & (nodes < nodes[:, None])

    def post_order(self) -> Bool[Array, "N N"]:
        """Whether valid node j comes before node i, if children go in order and then their parent."""
        ancestry = self.ancestry()
        to_the_left = ancestry @ self.elder_siblings() @ ancestry.T
        return (to_the_left | (ancestry.T & ~ancestry)) & self.valid

    def descend(self, inviting: Bool[Array, " N"]) -> Int[Array, ""]:
        """Where one row's walk from the root ends, if it always takes the first inviting child."""
        open_to = self.children() & inviting
        steps = jnp.where(open_to.any(-1), open_to.argmax(-1), jnp.arange(inviting.size))
        for _ in range(self.depth.bit_length()):
            steps = steps[steps]
        return steps[0]

    def continuation(
        self, node: Int[Array, ""], token: Int[Array, ""]
    ) -> tuple[Int[Array, " depth+1"], Int[Array, " depth+1"], Int[Array, ""]]:
        """One row's path from the root to `node`, the token after each node of it, and its length."""
        places, on_path = jnp.arange(self.depth + 1), self.ancestry()[node]
        path = jnp.argmax(on_path & (self.depths() == places[:, None]), axis=-1)
        length = on_path.sum()
        return path, jnp.where(places + 1 < length, jnp.roll(self.tokens[path], -1), token), length

    def spell(self, node: Int[Array, ""], token: Int[Array, ""]) -> tuple[Int[Array, " depth+1"], Array]:
        """The tokens that a verdict commits, and how many they are."""
        return self.continuation(node, token)[1:]

    def by_node(
        self, values: Shaped[Array, "K L+1 ..."] | Shaped[Array, "K L ..."]
    ) -> Shaped[Array, "N ..."]:
        """Rearranges one row's values for each prefix of each draft, using a prefix's first copy."""
        assert self.routes is not None, "only independent drafts have routes"
        is_at = self.routes[:, : values.shape[1]].ravel() == jnp.arange(self.tokens.size)[:, None]
        return values.reshape(-1, *values.shape[2:])[is_at.argmax(-1)]


def first_copies(drafts: Int[Array, "*B K L"]) -> Int[Array, "*B K L"]:
    """For each prefix of each draft, the first draft that has that prefix."""
    differences = jnp.cumsum(drafts[..., None, :] != drafts[..., None, :, :], axis=-1)
    return (differences == 0).argmax(-2)
