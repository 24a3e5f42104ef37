import concurrent.futures
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.operands import assert_product, assert_runs, exactly, matrices, rounded, rows_for
from tts_jax import ops
from tts_jax.ops import grouped
from tts_jax.ops.linear import reference

DTYPES = ["float32", "bfloat16", "int8"]
INPUTS = st.integers(1, 45).map(lambda steps: 16 * steps)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=40)
@given(st.integers(1, 45), INPUTS, st.integers(1, 70), st.integers(0, 2))
@example(3, 9008, 9, 1)
@example(70, 2048, 131, 2)
def test_the_kernel_multiplies_at_any_shape(kernels, dtype, count, inputs, outputs, layer):
    rng = np.random.default_rng([count, inputs, outputs])
    stack, rows = matrices(rng, (3, outputs, inputs), dtype), rows_for(rng, (count, inputs), dtype)
    actual = kernels.linear(rows, ops.InStack(None, stack, layer))
    assert_product(actual, rounded(rows, dtype), exactly(stack)[layer])


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=25)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 4), INPUTS)
def test_the_kernel_gives_each_run_its_expert(kernels, dtype, sizes, spare, inputs):
    rng = np.random.default_rng([*sizes, inputs])
    stack = matrices(rng, (2, len(sizes), 19, inputs), dtype)
    rows = rows_for(rng, (sum(sizes) + spare, inputs), dtype)
    actual = kernels.linear(rows, ops.InStack(None, stack, 1), np.array(sizes, np.int32))
    assert_runs(actual, rounded(rows, dtype), exactly(stack)[1], sizes)


def test_indices_out_of_range_stay_inside_the_arrays(kernels):
    rng = np.random.default_rng(0)
    stack, rows = matrices(rng, (2, 3, 5, 64), "float32"), rows_for(rng, (4, 64), "float32")
    actual = kernels.linear(rows, ops.InStack(None, stack, 99), np.array([-7, 2**31 - 1, 5], np.int32))
    assert_product(actual, rows, stack[1, 1].astype(float))


@pytest.mark.parametrize("shape", [(1, 576), (4, 8192), (40, 2048)])
def test_int8_keeps_15_bits_of_the_largest_input_that_shares_a_scale(kernels, shape):
    rng = np.random.default_rng(0)
    rows, size = rng.uniform(-1, 1, shape).astype(np.float32), shape[1]
    rows[:, 5] = 1000
    seen = kernels.linear(rows, ops.Quantised(np.eye(size, dtype=np.int8), np.ones((size, 1), np.float32)))
    assert abs(seen - rows).max() <= 1000 / 65000
    assert (abs(seen - rows) > 1 / 65000).sum(-1).max() <= 256


def test_int8_totals_do_not_overflow(kernels):
    weight = ops.Quantised(np.full((2, 16_384), -128, np.int8), np.ones((2, 1), np.float32))
    np.testing.assert_allclose(kernels.linear(np.full((1, 16_384), -1, np.float32), weight), 2**21, 1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_depends_on_no_other_and_keeps_its_nan(kernels, dtype):
    rng = np.random.default_rng(0)
    weight, rows = matrices(rng, (37, 4496), dtype), rng.normal(size=(43, 4496)).astype(np.float32)
    rows[3, 77], rows[4, -1] = np.nan, np.inf
    together = kernels.linear(rows, weight)
    assert np.isfinite(together).any(-1).tolist() == [row not in (3, 4) for row in range(43)]
    for row in (0, 5, 42):
        np.testing.assert_array_equal(together[row], kernels.linear(rows[row, None], weight)[0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_through_xla_it_agrees_with_the_reference_on_threads_that_compete(machine, dtype):
    rng = np.random.default_rng(0)
    weight, rows = matrices(rng, (1001, 320), dtype), rows_for(rng, (19, 320), dtype)
    expected = reference(rows, weight)
    many = jax.jit(lambda scales: jax.lax.map(lambda scale: ops.linear(scale * rows, weight) / scale, scales))
    scales = 2.0 ** np.arange(-20, 20, dtype=np.float32)
    assert f"tts_jax_linear_{dtype}_{machine.name}" in many.lower(scales).as_text()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for each in pool.map(lambda device: many(jax.device_put(scales, device)), jax.devices()[:4]):
            np.testing.assert_allclose(each - expected, 0, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [[3, 0, 20, 1], [0, 0, 0, 0], [0, 25, 0, 0]])
@pytest.mark.parametrize("run", [grouped._in_turn, grouped._row_by_row, grouped._all_experts])
def test_the_grouped_reference_agrees_with_the_kernel(monkeypatch, dtype, sizes, run):
    monkeypatch.setattr(grouped, "_in_turn", run)
    monkeypatch.setattr(grouped, "_FREE_ROWS", 1)
    rng = np.random.default_rng(0)
    weight, rows, sizes = matrices(rng, (4, 9, 80), dtype), rows_for(rng, (25, 80), dtype), jnp.array(sizes)
    expected = jax.jit(lambda *given: grouped.reference(*given))(rows, jax.device_put(weight), sizes)
    np.testing.assert_allclose(
        ops.grouped_linear(rows, weight, sizes), expected, atol=1e-5 * abs(expected).max()
    )


@pytest.mark.parametrize("run", [grouped.ragged, grouped._from_the_stack])
def test_a_crowded_expert_is_taken_from_its_layer_of_the_stack(run, monkeypatch):
    monkeypatch.setattr(grouped, "_in_turn", grouped._all_experts)
    monkeypatch.setattr(grouped, "_FREE_ROWS", 1)
    rng, sizes = np.random.default_rng(0), np.array([0, 1, 20, *[0] * 12, 2], np.int32)
    stack, rows = matrices(rng, (3, 16, 9, 32), "bfloat16"), rows_for(rng, (25, 32), "bfloat16")
    actual = np.asarray(jax.jit(run)(rows, ops.InStack(stack[0], stack, 1), sizes))
    assert_runs(actual, rounded(rows, "bfloat16"), exactly(stack)[1], sizes)


def test_vmap_meshes_export_and_gradients_agree_with_the_product():
    rng = np.random.default_rng(0)
    weight, rows = matrices(rng, (16, 64), "float32"), rng.normal(size=(8, 64)).astype(np.float32)
    product, expected = jax.jit(ops.linear), rows @ weight.T
    mesh = jax.make_mesh((8,), ("tensor",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    split = jax.device_put(weight, jax.NamedSharding(mesh, jax.P("tensor")))
    exported = jax.export.export(product)(rows, weight)
    for actual in (
        jax.vmap(product, (0, None))(rows[:, None], weight)[:, 0],
        product(rows, split),
        exported.call(rows, weight),
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert "all-gather" not in product.lower(rows, split).compile().as_text()
    gradients = jax.grad(lambda *given: (product(*given) ** 2).sum() / 2, (0, 1))(rows, weight)
    for actual, wanted in zip(gradients, (expected @ weight, expected.T @ rows), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-3)


def test_a_gated_product_has_the_gradient_of_its_parts_and_repeats_no_work():
    rng = np.random.default_rng(0)
    weight, rows = matrices(rng, (16, 64), "float32") / 8, rng.normal(size=(3, 64)).astype(np.float32)
    fused, apart = (
        jax.jit(jax.grad(lambda *given, form=form: (form(*given) ** 2).sum(), (0, 1)))
        for form in (ops.gated_linear, lambda *given: ops.swiglu(ops.linear(*given)))
    )
    for actual, expected in zip(fused(rows, weight), apart(rows, weight), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    texts = [each.lower(rows, weight).as_text() for each in (fused, apart)]
    assert len({(text.count("dot_general"), text.count("custom_call")) for text in texts}) == 1


def test_an_int8_matrix_passes_gradients_to_its_inputs():
    rng = np.random.default_rng(0)
    weight, rows = matrices(rng, (16, 64), "int8"), rng.normal(size=(3, 64)).astype(np.float32)
    gradient = jax.grad(lambda rows: ops.linear(rows, weight).sum())(rows)
    assert (abs(gradient - exactly(weight).sum(0)) <= 2**-8 * abs(exactly(weight)).sum(0)).all()


def test_a_guard_page_catches_a_read_past_the_end():
    program = """if True:
        import numpy as np
        from tests.support import guarded
        values = guarded.guarded(np.ones(5, np.float32), at_end=True)
        print(values[4], flush=True)
        print(np.lib.stride_tricks.as_strided(values, (6,))[5])
    """
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.stdout, ended.returncode < 0) == ("1.0\n", True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inputs", [1, 12, 24, 67])
def test_rows_that_are_not_whole_steps_are_multiplied_too(dtype, inputs):
    rng = np.random.default_rng(0)
    weight, rows = matrices(rng, (5, inputs), dtype), rows_for(rng, (3, inputs), dtype)
    assert_product(ops.linear(rows, weight), rounded(rows, dtype), exactly(weight))
