"""Padding, stale pages and the view of one row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tts_jax
from tests.support import reference, tiny
from tts_jax import ops
from tts_jax.models.block import Block

GREEDY = tts_jax.Sampling(0.0)


def filled(state, value):
    def fill(node):
        return jax.tree.map(lambda x: jnp.full_like(x, value), node) if isinstance(node, ops.Pages) else node

    return jax.tree.map(fill, state, is_leaf=lambda node: isinstance(node, ops.Pages))


def assert_greedy(built, prompt, state, row):
    tokens, lengths, _ = jax.device_get(state.transcript)
    reference.assert_greedy(built, prompt, tokens[row, len(prompt) : lengths[row]].tolist())


@pytest.mark.parametrize(
    "family", ["qwen3_5_moe_text", *(pytest.param(x, marks=pytest.mark.full) for x in ("llama", "gpt_oss"))]
)
@pytest.mark.full
def test_padding_stays_zero_and_has_a_finite_gradient(family):
    model, tensors = reference.in_memory(built := tiny.model(family))
    tokens, counts = jnp.array([[1, 2, 3, 4], [5, 6, 7, 8], [9, 9, 9, 9]]), jnp.array([4, 2, 0])

    def read(tensors):
        module, cache = model.bind(tensors), model.empty_cache(tensors, 3, 32)
        cache = cache.append(module.read(Block.from_text(tokens, cache), cache).entries, jnp.full(3, 4))
        reading = module.read(Block.from_text(tokens, cache, counts), cache, taps=(0, 1, 2))
        logits = module.logits(reading.hidden)
        return logits.sum(), (logits, reading.features)

    gradient, (logits, features) = jax.jit(jax.grad(read, has_aux=True))(tensors)
    np.testing.assert_array_equal(features.any(-1), np.arange(4) < counts[:, None])
    np.testing.assert_allclose(logits[1, :2], reference.logits(built, [5, 6, 7, 8, 5, 6])[4:], atol=1e-4)
    assert all(np.isfinite(x).all() and x.any() for x in jax.device_get(gradient).values())


def test_rows_that_are_idle_and_lanes_that_repeat_another_are_padding():
    certain = tiny.reciting([1, 2, 3, 4, 5])
    decoder, weights = reference.speculating(certain, certain, drafts=3, draft_length=3)
    state = decoder.init(weights, jax.random.key(0), [[1], [1]], [1, 0], tts_jax.Sampling())
    state, proposal = decoder.draft(weights, state)
    read = proposal.scratch[0].values.any((0, 3, 4))
    assert read.tolist() == [[True, False, False] * 2, [False] * 6]
    scored = decoder.score(weights, state, proposal).reading.hidden.any(-1)
    assert scored.tolist() == [[True] * 4 + [False] * 6, [False] * 10]


@pytest.fixture(scope="module")
def pair():
    return reference.speculating(tiny.model(), tiny.model(noise=0.15), drafts=2, draft_length=3, stride=4)


def test_a_reset_leaves_the_pages_alone_and_nan_in_them_is_harmless(pair):
    decoder, weights = pair
    state = filled(
        decoder.init(weights, jax.random.key(0), [[1, 2], [3, 4]], [2, 2], GREEDY, capacity=64), np.nan
    )
    state = decoder.reset(weights, state, jnp.array([True, True]), state.keys, GREEDY)
    assert all(np.isnan(cache.layers[0].keys).all() for cache in (state.cache, state.drafter.cache))

    state = decoder.extend(weights, state, jnp.array([[5, 6], [7, 0]]), jnp.array([2, 1]))
    state, info = decoder.step(weights, state)
    assert info.rounds.counts.max() > 1
    for row, prompt in enumerate([[5, 6], [7]]):
        assert_greedy(tiny.model(), prompt, state, row)


def test_one_row_is_extended_within_the_pool_of_all_and_the_pool_grows(pair):
    decoder, weights = pair
    state = decoder.init(weights, jax.random.key(0), [[1, 2], [0, 0]], [2, 0], GREEDY, capacity=64)
    prompt, alone = list(range(40)), jax.tree.map(lambda x: x[len(x) // 2][None], state)
    alone = decoder.extend(weights, alone, jnp.array([prompt]), jnp.array([40]))
    state = jax.tree.map(lambda x, new: x.at[len(x) // 2].set(new[0]), state, alone)

    state, _ = decoder.step(weights, decoder.grow(state, 100))
    assert state.cache.table.tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]
    for row, each in enumerate([[1, 2], prompt]):
        assert_greedy(tiny.model(), each, state, row)
