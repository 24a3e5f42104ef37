import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support import reference
from tts_jax import Sampling
from tts_jax.sampling import probabilities, sample
from tts_jax.transcript import Transcript
from tts_jax.tree import NO_TOKEN


@jax.jit
def distribution(logits, sampling, drafted):
    """After the prompt [1, 2] and the output [3]. The 4 is past the end of the text."""
    transcript = Transcript(jnp.array([[1, 2, 3, 4]]), jnp.array([3]), jnp.array([2]))
    probs, tokens = probabilities(logits[None, None], sampling.per_row(1), transcript, drafted[None, None])
    return probs[0, 0] if tokens is None else jnp.zeros_like(logits).at[tokens].set(probs)


@given(
    seed=st.integers(0, 10_000),
    settings=st.fixed_dictionaries(
        {
            "temperature": st.floats(0.2, 3),
            "top_k": st.integers(0, 60) | st.just(210),
            "top_p": st.sampled_from([0.1, 0.5, 0.9, 0.99, 1.0]),
            "min_p": st.sampled_from([0.0, 0.01, 0.3]),
            "repetition_penalty": st.floats(0.5, 2),
            "presence_penalty": st.floats(-2, 2, allow_subnormal=False),
        }
    ),
)
def test_settings_act_as_in_transformers(seed, settings):
    logits = 2 * np.random.default_rng(seed).standard_normal(200, np.float32)
    expected = reference.processed(logits, [1, 2], [3, 5], settings)
    for sampling in (Sampling(**settings), Sampling(**settings).shortlisted()):
        np.testing.assert_allclose(
            distribution(logits, sampling, jnp.array([5, NO_TOKEN])), expected, atol=2e-6
        )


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
