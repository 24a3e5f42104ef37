import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tts_jax import hardware
from tts_jax.models.matmul import Quantised, against_keys, project


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("has_instructions", [False, True])
def test_every_cpu_kernel_gives_the_plain_product(rows, has_instructions, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_multiplies_bfloat16", lambda: has_instructions)
    jax.clear_caches()
    rng = np.random.default_rng(0)
    inputs, weight = (
        rng.standard_normal(shape).astype(jnp.bfloat16) for shape in [(1, rows, 2048), (24, 2048)]
    )
    result = jax.jit(project)(inputs.astype(np.float32), weight)
    assert result.dtype == jnp.float32
    np.testing.assert_allclose(result, inputs.astype(float) @ weight.astype(float).T, atol=1e-3)


@pytest.mark.parametrize(("rows", "width"), [(1, 6144), (4, 1536), (1, 8192), (5, 8192), (40, 8192)])
@pytest.mark.parametrize("inputs", ["with an outlier", "worst for overflow", "zero"])
def test_every_int8_kernel_gives_the_plain_product(rows, width, inputs):
    """One loop, digits, and widening, which rounds its inputs as a bfloat16 matrix does."""
    rng = np.random.default_rng(0)
    weight = Quantised.of(rng.choice([-1.0, 1.0], (24, width)))
    values = {
        "with an outlier": rng.standard_normal((rows, width)) + 100 * (np.arange(width) == 7),
        "worst for overflow": np.sign(weight.values[:1]).repeat(rows, axis=0),
        "zero": np.zeros((rows, width)),
    }[inputs].astype(np.float32)
    values = values.astype(jnp.bfloat16).astype(np.float32) if rows > 32 else values
    expected = values @ np.asarray(weight.values * weight.scales).T
    np.testing.assert_allclose(jax.jit(project)(values[None], weight)[0], expected, atol=0.4, rtol=1e-3)


@pytest.mark.parametrize("rows", [1, 4])
def test_an_int8_matrix_is_never_widened_whole(rows):
    def twice_in_a_loop(inputs, weight):
        return jax.lax.fori_loop(0, 3, lambda _, x: project(x, weight), project(inputs, weight))

    arguments = (jnp.ones((1, rows, 320)), Quantised.of(jnp.ones((320, 320))))
    memory = jax.jit(twice_in_a_loop).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 320 * 320


def test_many_keys_give_the_plain_scores():
    rng = np.random.default_rng(0)
    queries, keys = (rng.standard_normal((1, 4, count, 64), np.float32) for count in (3, 2048))
    np.testing.assert_allclose(jax.jit(against_keys)(queries, keys), queries @ keys.mT, atol=1e-4)


def test_gradients_pass_through_an_int8_matrix():
    rng = np.random.default_rng(0)
    inputs, weight, cotangent = (
        rng.standard_normal(s, np.float32) for s in [(1, 3, 40), (24, 40), (1, 3, 24)]
    )
    gradient = jax.grad(lambda x: (project(x, Quantised.of(weight)) * cotangent).sum())(inputs)
    np.testing.assert_allclose(gradient, cotangent @ weight, atol=0.15)
