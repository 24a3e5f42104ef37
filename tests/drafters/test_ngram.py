import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tts_jax import NgramDrafter
from tts_jax.core.transcript import Transcript
from tts_jax.drafters.base import DraftRequest, Shape


@jax.jit
def propose(tokens, length):
    transcript = Transcript(tokens[None], length[None], length[None])
    order = DraftRequest(Shape(drafts=2, length=3, nodes=6), 4, 0, jnp.ones(1, bool), None, None)
    tree = NgramDrafter(longest_suffix=4).propose(None, None, transcript, order)[1].tree
    return tree.tokens[0], tree.valid[0]


def by_search(text):
    drafts = []
    for size in range(min(4, len(text)), 0, -1):
        for start in range(len(text) - 1, size - 1, -1):
            is_new = all(draft[0] != text[start] for draft in drafts)
            if text[start - size : start] == text[-size:] and is_new:
                drafts.append((text[start:] * 3)[:3])
    return [token for level in zip(*drafts[:2], strict=True) for token in level]


@given(st.lists(st.integers(0, 3), min_size=24, max_size=24), st.integers(1, 24))
def test_drafts_follow_the_longest_then_latest_match(buffer, length):
    tokens, valid = jax.device_get(propose(np.array(buffer), np.int32(length)))
    assert tokens[valid].tolist() == [buffer[length - 1], *by_search(buffer[:length])]
