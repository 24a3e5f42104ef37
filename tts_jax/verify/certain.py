"""Lets a rule for independent drafts verify tokens that were not sampled."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from tts_jax.core.sampling import Distribution
from tts_jax.core.tree import Tree


def as_drafts(
    tree: Tree, proposed: Distribution | None, wanted: Distribution, is_ranked: Bool[Array, ""]
) -> tuple[Tree, Distribution]:
    """One row's tree as independent drafts, which it is already if it has routes, unless it `is_ranked`.

    A ranked tree becomes its first path, as drafts from distributions that are certain of each token.
    Its other branches are dropped, since no such distribution could have given them.
    """
    end = tree.descend(tree.valid)
    path, _, length = tree.continuation(end, jnp.int32(0))
    route, on_path = jnp.where(jnp.arange(path.size) < length, path, 0), tree.ancestry()[end]
    leads_to = tree.children() & on_path
    following, goes_on = tree.tokens[leads_to.argmax(-1)], leads_to.any(-1, keepdims=True)

    like = proposed or wanted
    if like.tokens is None:
        certain = Distribution(jax.nn.one_hot(following, like.probs.shape[-1]) * goes_on)
    else:
        first = jnp.arange(like.probs.shape[-1]) == 0
        certain = Distribution(
            jnp.float32(first & goes_on), jnp.where(first, following[:, None], like.tokens)
        )
    if tree.routes is None or proposed is None:
        return dataclasses.replace(tree, valid=on_path, routes=route[None]), certain
    chain = dataclasses.replace(tree, valid=on_path, routes=jnp.broadcast_to(route, tree.routes.shape))
    return jax.tree.map(lambda x, y: jnp.where(is_ranked, x, y), (chain, certain), (tree, proposed))
