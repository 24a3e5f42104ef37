"""The draft tree, the one shape in which tokens reach the target.

Shapes throughout the package: B rows in a batch, N nodes in a tree or block, K drafts of L tokens,
V tokens in the vocabulary, T slots in a cache, H hidden units, S rounds between two updates.
"""

from typing import Literal, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from tts_jax.rows import gather_rows

Kind = Literal["independent", "ranked"]


@struct.dataclass
class Tree:
    """Candidate continuations of each row. Node 0, the root, is the last committed token.

    Attributes:
        tokens: The token at each node.
        parents: Each node's parent, which comes before it. The root is its own parent.
        valid: False at nodes that only fill the fixed shape.
        depth: The most tokens on any path below the root.
        kind: "independent" for drafts sampled one by one and laid out by `from_drafts`, which any
            rule can verify; "ranked" for tokens chosen in any other way, which are matched.
    """

    tokens: Int[Array, "*B N"]
    parents: Int[Array, "*B N"]
    valid: Bool[Array, "*B N"]
    depth: int = struct.field(pytree_node=False)
    kind: Kind = struct.field(pytree_node=False)

    @classmethod
    def from_drafts(
        cls,
        root: Int[Array, " B"],
        drafts: Int[Array, "B K L"],
        lengths: Int[Array, "B K"],
        kind: Kind,
    ) -> Self:
        """Hangs K chains from the root, one after the other, each valid up to its length."""
        batch, count, depth = drafts.shape
        parents = np.pad(draft_paths(count, depth)[:, :-1].ravel(), (1, 0))
        valid = jnp.arange(depth) < lengths[..., None]
        return cls(
            tokens=jnp.concatenate([root[:, None], drafts.reshape(batch, -1)], axis=1),
            parents=jnp.broadcast_to(parents, (batch, parents.size)),
            valid=jnp.pad(valid.reshape(batch, -1), ((0, 0), (1, 0)), constant_values=True),
            depth=depth,
            kind=kind,
        )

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

    def path_to(self, node: Int[Array, " B"]) -> Int[Array, "B depth+1"]:
        """The nodes from the root down to `node`, then the root again as padding."""
        on_path = gather_rows(self.ancestry(), node)
        at_depth = self.depths()[:, None, :] == jnp.arange(self.depth + 1)[:, None]
        return jnp.argmax(on_path[:, None, :] & at_depth, axis=-1)


def draft_paths(count: int, depth: int) -> Int[np.ndarray, "K L+1"]:
    """The nodes along each draft of `Tree.from_drafts`, the root included."""
    return np.pad(1 + np.arange(count * depth).reshape(count, depth), ((0, 0), (1, 0)))
