import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import reference
from tts_jax import Tree, verify


@functools.partial(jax.jit, static_argnums=(0, 3, 4, 5))
def simulate(rule, p, q, count, length, trials):
    """Rounds between two Markov chains that start from token 0, each continued to L + 1 tokens."""

    def chain(key, table, forced, kept):
        def step(previous, place):
            drawn = jax.random.categorical(jax.random.fold_in(key, place), jnp.log(table[previous]))
            token = jnp.where(place < kept, forced[place], drawn)
            return token, token

        return jax.lax.scan(step, 0, jnp.arange(len(forced)))[1]

    def one_round(key):
        keys = jax.random.split(key, count + 2)
        drafts = jax.vmap(lambda key: chain(key, q, jnp.zeros(length, int), 0))(keys[2:])
        before = jnp.pad(drafts, ((0, 0), (1, 0)))
        tokens, kept = verify.verify_drafts(rule, keys[0], drafts, q[before[:, :-1]], p[before])
        return chain(keys[1], p, tokens, kept), kept - 1

    return jax.vmap(one_round)(jax.random.split(jax.random.key(0), trials))


def law_of(p, length):
    return reference.enumerated_law(lambda prefix: p[prefix[-1] if prefix else 0], len(p), length)


@pytest.mark.parametrize(
    ("q", "count", "length", "by_token", "by_blocks"),
    [
        ((0.25, 0.75), 1, 3, 1.7344, 1.9219),
        ((0.25, 0.75), 2, 1, 0.8125, 0.8476),
        ((0.25, 0.75), 2, 3, 1.9387, 2.2838),
        ((0.25, 0.75), 3, 2, 1.5549, 1.7341),
        ((0.5, 0.5), 2, 3, 3, 3),
    ],
)
def test_accepted_lengths_are_the_enumerated_ones(q, count, length, by_token, by_blocks):
    p = np.full((2, 2), 0.5)
    for rule, expected in [(verify.token, by_token), (verify.spectr_gbv, by_blocks)]:
        texts, accepted = simulate(rule, p, np.array([q, q]), count, length, 400_000)
        error = float(accepted.std()) / len(accepted) ** 0.5
        print(f"{rule.__name__}, K {count}, L {length}: {np.mean(np.asarray(accepted)):.4f} ± {error:.4f}")
        assert np.mean(np.asarray(accepted)) == pytest.approx(expected, abs=4 * error + 1e-4)
        assert reference.fit(texts, law_of(p, length + 1)) > 1e-3


def matching(key, tree, draft_probs, target_probs):
    return verify.match(key, tree, target_probs)


def awkward_table(rng):
    """Rows with zeros, near-zeros and certainties. The first is never certain."""
    table = rng.dirichlet(np.full(3, rng.choice([0.1, 1])), 3) * (rng.random((3, 3)) < 0.7)
    table[np.arange(3), rng.integers(0, 3, 3)] += 0.1
    table[0, :2] += 0.05
    return table / table.sum(-1, keepdims=True)


@pytest.mark.parametrize("rule", [verify.spectr_gbv, verify.token, matching])
@given(seed=st.integers(0, 10_000), closeness=st.sampled_from([0, 0, 0.9, 1 - 1e-6, 1]))
def test_any_pair_gives_the_targets_law(rule, seed, closeness):
    rng = np.random.default_rng(seed)
    p = awkward_table(rng)
    q = closeness * p + (1 - closeness) * awkward_table(rng)
    texts, _ = simulate(rule, p, q, 4, 2, 10_000)
    assert reference.fit(texts, law_of(p, 3)) > 1e-6


@pytest.mark.parametrize("rule", verify.RULES.values())
def test_certain_distributions_reduce_to_matching(rule):
    drafts, wanted = jnp.array([[1, 2, 3]] * 2), jnp.array([[1, 2, 0, 1]] * 2)
    one_hot = [jax.nn.one_hot(tokens, 4) for tokens in (drafts, wanted)]
    tokens, kept = verify.verify_drafts(rule, jax.random.key(0), drafts, *one_hot)
    assert tokens[:kept].tolist() == [1, 2, 0]


def test_matching_ignores_invalid_nodes():
    tree = Tree(jnp.array([0, 1, 2]), jnp.array([0, 0, 1]), jnp.array([True, True, False]), None, depth=2)
    verdict = verify.match(jax.random.key(0), tree, jax.nn.one_hot(jnp.array([1, 2, 3]), 4))
    assert (verdict.node, verdict.token) == (1, 2)
