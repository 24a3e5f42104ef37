import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.operands import assert_product, attention_case, exactly, matrices, rounded, rows_for
from tts_jax import ops
from tts_jax.ops import constant_cache, tiles
from tts_jax.ops.linear import transposed_reference

DTYPES = ["float32", "bfloat16", "int8"]
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=15)
@given(st.integers(1, 20), st.integers(1, 300), st.integers(64, 200), st.sampled_from([-1, 0, 1, 99]))
@example(300, 129, 65, 1)
def test_the_transposed_kernel_multiplies_at_any_shape(kernels, dtype, count, outputs, inputs, layer):
    rng, chosen = np.random.default_rng([count, inputs, outputs]), np.clip(layer, 0, 2)
    stack, rows = matrices(rng, (3, outputs, inputs), dtype), rows_for(rng, (count, outputs), "float32")
    actual = kernels.transposed(rows, ops.InStack(None, stack, layer))
    if dtype == "int8":
        rows, stack, dtype = rows * stack.scales[chosen].T, stack.values, "bfloat16"
    assert_product(actual, rounded(rows, dtype), exactly(stack)[chosen].T)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_cotangent_of_zeros_gives_zeros_and_a_nan_stays_in_its_row(kernels, dtype):
    weight, rows = matrices(np.random.default_rng(0), (9, 64), dtype), np.zeros((3, 9), np.float32)
    assert not kernels.transposed(rows, weight).any()
    rows[0], rows[1, -1] = 1, np.nan
    assert np.isnan(kernels.transposed(rows, weight)).mean(-1).tolist() == [0, 1, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_gradients_of_a_scan_over_a_stack_come_from_the_kernel(machine, dtype):
    rng = np.random.default_rng(0)
    stack, rows = matrices(rng, (2, 70, 80), dtype), rng.normal(size=(2, 7, 80)).astype(np.float32)
    cotangents = rows_for(rng, (14, 70), "float32").reshape(2, 7, 70)

    def products(rows, stack):
        whole = jax.lax.stop_gradient(stack)
        return jax.lax.map(
            lambda x: ops.linear(x[0], ops.InStack(x[1], whole, x[2])), (rows, stack, jnp.arange(2))
        )

    program = jax.jit(lambda *given: jax.vjp(products, *given)[1](cotangents)).lower(rows, stack).compile()
    assert f"tts_jax_transposed_{dtype}_{machine.name}" in program.as_text()
    assert "dot_general" not in program.as_text()
    of_rows, of_stack = program(rows, stack)
    expected = jax.jit(jax.vmap(transposed_reference))(cotangents, stack)
    np.testing.assert_allclose(of_rows, expected, atol=1e-5 * abs(expected).max())
    if dtype != "int8":
        expected = rounded(cotangents, dtype).mT @ rounded(rows, dtype)
        np.testing.assert_allclose(exactly(np.asarray(of_stack)), expected, jnp.finfo(dtype).eps, 1e-5)


def test_the_scales_of_an_fp8_matrix_have_a_gradient():
    rng = np.random.default_rng(0)
    weight, rows = matrices(rng, (5, 64), "fp8"), rng.normal(size=(3, 64)).astype(np.float32)
    weight = weight._replace(scales=weight.scales.astype(np.float32))
    of_rows, of_weight = jax.jit(jax.grad(lambda *given: ops.linear(*given).sum(), (0, 1)))(rows, weight)
    np.testing.assert_allclose(of_rows[0], exactly(weight).sum(0), atol=1e-4)
    expected = (exactly(weight.values) * rows.sum(0)).reshape(5, 2, 32).sum(-1)
    np.testing.assert_allclose(of_weight.scales, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "shape",
    [
        (30, 3, 64, 32, 1),
        *(pytest.param(x, marks=pytest.mark.full) for x in [(5, 1, 6, 7, 2), (3, 2, 130, 16, 1)]),
    ],
    ids=str,
)
def test_the_kernels_over_a_constant_cache_agree_with_the_reference(kernels, dtype, shape):
    (queries, _, *cache, visible, _, _), _ = attention_case(dtype, shape[0], 0, *shape[1:], False)
    rng, arguments = np.random.default_rng(0), (queries, *cache, visible)
    change = rng.normal(size=queries.shape).astype(np.float32)
    baseline = rng.normal(size=(*queries.shape[:-1], 1)).astype(np.float32)

    @jax.jit
    def in_float32(queries, pages, *rest):
        given = (tiles.bounded, queries, jax.tree.map(lambda x: x.astype(np.float32), pages), *rest)
        mixed, totals = constant_cache.attend_in_tiles(*given)
        return mixed, totals, constant_cache.slopes_in_tiles(*given, totals, change, baseline)

    mixed, totals = kernels.cached(*arguments)
    actual = mixed, totals, kernels.slopes(*arguments, totals, change, baseline)
    for each, expected in zip(actual, in_float32(*arguments), strict=True):
        np.testing.assert_allclose(each, expected, TOLERANCES[dtype], TOLERANCES[dtype], equal_nan=False)
