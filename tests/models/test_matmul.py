import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tts_jax import hardware
from tts_jax.models.matmul import Quantised, project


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


def test_gradients_pass_through_an_int8_matrix():
    rng = np.random.default_rng(0)
    inputs, weight, cotangent = (
        rng.standard_normal(s, np.float32) for s in [(1, 3, 40), (24, 40), (1, 3, 24)]
    )
    gradient = jax.grad(lambda x: (project(x, Quantised.of(weight)) * cotangent).sum())(inputs)
    np.testing.assert_allclose(gradient, cotangent @ weight, atol=0.15)
