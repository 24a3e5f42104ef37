import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.operands import assert_product, assert_runs, rows_for
from tts_jax import ops


def packed(rng, shape, run=32, dtype=jnp.bfloat16):
    """Matrices of every code, and their values in float64."""
    pairs = rng.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8)
    scales = 2.0 ** rng.integers(-9, 3, (*shape[:-1], shape[-1] // run))
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(shape)
    exact = codes.view(jnp.float4_e2m1fn).astype(float) * scales.repeat(run, -1)
    return ops.Mxfp4(pairs, scales.astype(dtype)), exact


@settings(max_examples=25)
@given(st.lists(st.integers(0, 19), min_size=1, max_size=4), st.integers(1, 40), st.integers(1, 70))
@example([70, 1], 90, 231)
def test_the_kernel_multiplies_each_run_at_any_shape(kernels, sizes, steps, outputs):
    rng = np.random.default_rng([*sizes, steps, outputs])
    stack, exact = packed(rng, (2, len(sizes), outputs, 32 * steps))
    rows = rows_for(rng, (sum(sizes) + 1, 32 * steps), "int8")
    actual = kernels.linear(rows, ops.InStack(None, stack, 1), np.array(sizes, np.int32))
    assert_runs(actual, rows.astype(float), exact[1], sizes)


def test_totals_do_not_overflow(kernels):
    weight = ops.Mxfp4(np.full((2, 2048), 0xFF, np.uint8), np.ones((2, 128), jnp.bfloat16))
    np.testing.assert_allclose(kernels.linear(np.full((1, 4096), -1, np.float32), weight), 6 * 4096, 1e-6)


def test_inputs_keep_15_bits_and_a_row_depends_on_no_other(kernels):
    rng = np.random.default_rng(0)
    (weight, exact), rows = packed(rng, (37, 2880)), rng.uniform(-1, 1, (11, 2880)).astype(np.float32)
    rows[3, 77] = np.nan
    together = kernels.linear(rows, weight)
    assert (abs(together - rows @ exact.T) <= abs(exact).sum(-1) / 65000).all(-1).tolist() == [
        row != 3 for row in range(11)
    ]
    assert np.isnan(together[3]).all()
    np.testing.assert_array_equal(together[10], kernels.linear(rows[10:], weight)[0])


@pytest.mark.parametrize(
    ("run", "dtype", "has_kernel"), [(32, "bfloat16", True), (16, "bfloat16", False), (32, "float32", False)]
)
def test_only_whole_runs_in_bfloat16_go_to_the_kernel(machine, run, dtype, has_kernel):
    rng = np.random.default_rng(0)
    (weight, exact), rows = packed(rng, (301, 320), run, jnp.dtype(dtype)), rows_for(rng, (5, 320), "int8")
    program = jax.jit(ops.linear).lower(rows, weight)
    assert (f"tts_jax_linear_mxfp4_{machine.name}" in program.as_text()) == has_kernel
    assert_product(np.asarray(program.compile()(rows, weight)), rows.astype(float), exact)
