import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support import reference
from tts_jax import Sampling
from tts_jax.core.sampling import probabilities, sample
from tts_jax.core.transcript import Transcript
from tts_jax.core.tree import NO_TOKEN


@jax.jit
def distribution(logits, sampling, drafted):
    """After the prompt [1, 2] and the output [3]. The 4 is past the end of the text."""
    transcript = Transcript(jnp.array([[1, 2, 3, 4]]), jnp.array([3]), jnp.array([2]))
    probs, tokens = probabilities(logits[None, None], sampling.per_row(1), transcript, drafted[None, None])
    return probs[0, 0] if tokens is None else jnp.zeros_like(logits).at[tokens].set(probs)


def within(low, high, *usual):
    """All that the option allows, evenly by magnitude, and its usual values."""
    return st.floats(np.log(low), np.log(high)).map(np.exp).map(float) | st.sampled_from([*usual, low, high])


@settings(max_examples=300)
@given(
    seed=st.integers(0, 10_000),
    options=st.fixed_dictionaries(
        {
            "temperature": within(1e-6, 1e6, 1.0) | st.floats(0.2, 3),
            "top_k": st.integers(0, 60) | st.sampled_from([199, 200, 210, 2**31 - 1]),
            "top_p": within(1e-9, 1.0, 0.1, 0.5, 0.9, 0.99),
            "min_p": within(1e-9, 1.0, 0.0, 0.01, 0.3),
            "repetition_penalty": within(1e-3, 1e3, 1.0) | st.floats(0.5, 2),
            "presence_penalty": st.floats(-2, 2, allow_subnormal=False) | st.sampled_from([-1e3, 1e3]),
        }
    ),
)
def test_settings_act_as_in_transformers(seed, options):
    logits = 2 * np.random.default_rng(seed).standard_normal(200, np.float32)
    expected = reference.processed(logits, [1, 2], [3, 5], options)
    # A filter whose cut falls within rounding of a token may go either way.
    for nudge in (1 - 1e-5, 1 + 1e-5):
        nudged = {name: min(options[name] * nudge, 1.0) for name in ("top_p", "min_p") if options[name] < 1}
        assume(
            np.allclose(reference.processed(logits, [1, 2], [3, 5], options | nudged), expected, atol=1e-7)
        )
    for sampling in (Sampling(**options), Sampling(**options).shortlisted()):
        np.testing.assert_allclose(
            distribution(logits, sampling, jnp.array([5, NO_TOKEN])), expected, atol=2e-6
        )


@pytest.mark.parametrize("shortlisted", [False, True])
def test_tokens_tied_at_a_cut_are_kept(shortlisted):
    logits = jnp.full(100, -9.0).at[7].set(1).at[jnp.array([3, 50, 99])].set(-0.5)
    for sampling in (Sampling(top_k=2), Sampling(top_k=20, top_p=0.65)):
        probs = distribution(
            logits, sampling.shortlisted() if shortlisted else sampling, jnp.array([NO_TOKEN])
        )
        assert np.flatnonzero(probs).tolist() == [3, 7, 50, 99]


def test_an_accelerator_finds_the_same_cuts(monkeypatch):
    logits = 2 * np.random.default_rng(0).standard_normal(20_000, np.float32)
    arguments = (logits, Sampling(0.7, top_k=3000, top_p=0.9), jnp.array([NO_TOKEN]))
    expected = distribution(*arguments)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    np.testing.assert_array_equal(jax.jit(lambda: distribution.__wrapped__(*arguments))() > 0, expected > 0)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_suppressed_tokens_leave_the_distribution_before_the_filters(temperature):
    logits, sampling = jnp.array([3.0, 2.0, 1.0, 1.0, 0.0, 9.0]), Sampling(temperature, top_k=2)
    probs = distribution(logits, sampling._replace(suppressed=np.array([0, 5, -1])), jnp.array([NO_TOKEN]))
    assert np.flatnonzero(probs).tolist() == ([1, 2, 3] if temperature else [1])


def test_a_shortlist_needs_a_small_top_k_in_every_row():
    top_ks = [None, [20, 0], [20, 50], 1, 5000]
    assert [Sampling(top_k=each).shortlisted().shortlist for each in top_ks] == [None, None, 128, 64, None]


def test_extreme_settings_keep_the_best_token():
    logits, nothing = jnp.array([30.0, 31.0, -jnp.inf, 5.0, 1.0, 0.0]), jnp.array([NO_TOKEN])
    for sampling in [
        Sampling(0.0),
        Sampling(1e-44),
        Sampling(top_p=0.0),
        Sampling(top_k=1),
        Sampling(min_p=1.0),
    ]:
        np.testing.assert_array_equal(distribution(logits, sampling, nothing), [0, 1, 0, 0, 0, 0])


def test_sample_follows_unnormalised_mass():
    mass = np.array([0, 3, 0, 0, 0, 0, 0, 0, 1, 0.01, 2], np.float32)
    draws = jax.vmap(sample, (0, None))(jax.random.split(jax.random.key(0), 100_000), mass)
    assert reference.fit(draws[:, None], mass.astype(float)) > 1e-3


def test_sample_never_draws_a_mass_that_rounding_made_negative():
    keys = jax.random.split(jax.random.key(0), 100)
    assert set(jax.vmap(sample, (0, None))(keys, jnp.array([-1e-7, 0, 1, -1e-7, -1e-7])).tolist()) == {2}
