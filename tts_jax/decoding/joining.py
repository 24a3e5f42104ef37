"""Lets the memory draft in a drafter's place, for the rows in which it is confident.

That choice follows from the text so far and from no draw, and those rows are verified by matching,
so the output stays exact.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from tts_jax.core.rows import resized, where_rows
from tts_jax.core.steering import Steering
from tts_jax.core.transcript import Transcript
from tts_jax.core.tree import Tree
from tts_jax.drafters import memory
from tts_jax.drafters.base import DraftRequest, Shape

# The share of a draft's tokens, or of this many, that the memory must expect to have accepted.
_CONFIDENCE, _LONG_DRAFT = 0.75, 4


def spare_nodes(shape: Shape) -> int:
    """Where the memory is confident it is mostly copying, which pays for a longer draft."""
    return min(2, shape.nodes - 1)


def offer(transcript: Transcript, request: DraftRequest) -> tuple[Tree, Bool[Array, " B"]]:
    """The memory's tree, and the rows that should take it."""
    shape, spare = request.shape, spare_nodes(request.shape)
    longer = shape._replace(length=shape.length + spare, nodes=shape.nodes + spare)
    tree, expected = memory.recall(transcript, request._replace(shape=longer))
    return tree, request.live & (expected >= _CONFIDENCE * min(shape.length, _LONG_DRAFT))


def joined(drafted: Tree, recalled: Tree, chosen: Bool[Array, " B"]) -> Steering:
    size = recalled.tokens.shape[1]
    own = jax.tree.map(lambda x: resized(x, size, axis=1), (drafted.tokens, drafted.parents, drafted.valid))
    tokens, parents, valid = where_rows(chosen, (recalled.tokens, recalled.parents, recalled.valid), own)
    tree = Tree(tokens, parents, valid, None, recalled.depth, max(recalled.width, drafted.width))
    origins = jnp.where(valid & ~chosen[:, None], jnp.arange(size), -1)
    return Steering(tree, origins, allowed=None, guessed=chosen)
