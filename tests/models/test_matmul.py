import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tts_jax import hardware
from tts_jax.models.matmul import BlockScaled, Quantised, against_keys, project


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


@pytest.mark.parametrize(
    ("rows", "width", "widens"),
    [(1, 6144, False), (4, 1536, False), *((rows, 8192, False) for rows in (1, 4, 5, 40)), (40, 8192, True)],
)
@pytest.mark.parametrize("inputs", ["with an outlier", "worst for overflow", "zero"])
def test_every_int8_kernel_gives_the_plain_product(rows, width, widens, inputs, monkeypatch):
    """One loop, digits, and widening, which rounds its inputs as a bfloat16 matrix does."""
    if rows == 40:
        monkeypatch.setattr(hardware, "cpu_multiplies_bfloat16", lambda: widens)
        jax.clear_caches()
    rng = np.random.default_rng(0)
    weight = Quantised.of(rng.choice([-1.0, 1.0], (24, width)))
    values = {
        "with an outlier": rng.standard_normal((rows, width)) + 100 * (np.arange(width) == 7),
        "worst for overflow": np.sign(weight.values[:1]).repeat(rows, axis=0),
        "zero": np.zeros((rows, width)),
    }[inputs].astype(np.float32)
    values = values.astype(jnp.bfloat16).astype(np.float32) if widens else values
    expected = values @ np.asarray(weight.values * weight.scales).T
    np.testing.assert_allclose(jax.jit(project)(values[None], weight)[0], expected, atol=0.4, rtol=1e-3)


@pytest.mark.parametrize("rows", [1, 4])
def test_an_int8_matrix_is_never_widened_whole(rows):
    def twice_in_a_loop(inputs, weight):
        return jax.lax.fori_loop(0, 3, lambda _, x: project(x, weight), project(inputs, weight))

    arguments = (jnp.ones((1, rows, 320)), Quantised.of(jnp.ones((320, 320))))
    memory = jax.jit(twice_in_a_loop).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 320 * 320


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_quantised_matrices_are_widened_one_at_a_time(kind, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_multiplies_bfloat16", lambda: True)
    jax.clear_caches()
    chain = jax.jit(lambda inputs, weights: functools.reduce(project, weights, inputs))
    ones = jnp.ones((1024, 1024), jnp.bfloat16)
    weight = (
        Quantised.of(ones) if kind == "int8" else BlockScaled(ones.astype(jnp.float8_e4m3fn), ones[:, :8])
    )
    arguments = (jnp.ones((1, 40, 1024)), [weight] * 12)
    assert chain.lower(*arguments).compile().memory_analysis().temp_size_in_bytes < 2 * 4 * 1024**2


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
