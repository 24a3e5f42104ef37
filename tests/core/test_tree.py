import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tts_jax import Tree

merge = jax.jit(lambda drafts, lengths: Tree.from_drafts(9, drafts, lengths, 13))
follow = jax.jit(jax.vmap(lambda tree, node: tree.continuation(node, 8), (None, 0)))


@given(arrays(np.int32, (3, 4), elements=st.integers(0, 1)), arrays(np.int32, 3, elements=st.integers(0, 4)))
def test_a_tree_holds_each_prefix_once(drafts, lengths):
    tree = merge(drafts, lengths)
    _, tokens, counts = jax.device_get(follow(tree, np.arange(13)))
    spelled = [tuple(row[: count - 1]) for row, count in zip(tokens, counts, strict=True)]

    prefixes = {(k, n): tuple(drafts[k, :n]) for k in range(3) for n in range(lengths[k] + 1)}
    assert sorted(spelled[node] for node in np.flatnonzero(tree.valid)) == sorted(set(prefixes.values()))
    assert all(spelled[np.asarray(tree.routes)[at]] == prefix for at, prefix in prefixes.items())
    assert (tokens[np.arange(13), counts - 1] == 8).all()
    assert (tree.parents[1:] < np.arange(1, 13)).all()
