"""The kernels for NVIDIA GPUs, which Triton interprets on any other device."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import interpreted, operands
from tts_jax import ops
from tts_jax.ops import gated, grouped, tiles, trials
from tts_jax.ops.attention import reference as attention_reference
from tts_jax.ops.constant_cache import attend_in_tiles, slopes_in_tiles
from tts_jax.ops.cuda import attention, heads, linear
from tts_jax.ops.heads import reference as heads_reference
from tts_jax.ops.linear import reference as linear_reference
from tts_jax.ops.trial_inputs import HeadsTrial

DTYPES = ["bfloat16", "int8", "fp8"]
INPUTS = st.sampled_from([32, 96, 512, 1280])


@pytest.fixture(scope="module", autouse=True)
def _on_any_device():
    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() != "gpu":
            interpreted.install(patch)
        yield


def second_of(stack):
    return ops.InStack(jax.tree.map(lambda x: x[1], stack), stack, np.int32(1))


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=2)
@given(st.integers(1, 70), INPUTS, st.integers(1, 70))
@example(300, 256, 131)
def test_the_product_at_any_shape(dtype, count, inputs, outputs):
    rng = np.random.default_rng([count, inputs, outputs])
    stack = operands.matrices(rng, (3, outputs, inputs), dtype)
    rows = operands.rows_for(rng, (count, inputs), dtype)
    actual = np.asarray(jax.jit(linear.product)(rows, second_of(stack)))
    operands.assert_product(actual, operands.rounded(rows, dtype), operands.exactly(stack)[1])


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=2)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=9), st.integers(1, 4), INPUTS)
@example([0, 70, 0, 0, 0, 0, 1, 16, 0, 0, 0, 0], 19, 64)
def test_each_run_gets_its_expert(dtype, sizes, spare, inputs):
    rng = np.random.default_rng([*sizes, inputs])
    stack = operands.matrices(rng, (2, len(sizes), 19, inputs), dtype)
    rows = operands.rows_for(rng, (sum(sizes) + spare, inputs), dtype)
    actual = np.asarray(jax.jit(linear.product)(rows, second_of(stack), np.array(sizes, np.int32)))
    operands.assert_runs(actual, operands.rounded(rows, dtype), operands.exactly(stack)[1], sizes)


def test_experts_in_mxfp4_are_decoded_in_the_kernel_and_pass_a_trial(monkeypatch):
    rng, sizes = np.random.default_rng(0), np.array([2, 0, 18], np.int32)
    pairs = rng.integers(0, 256, (2, 3, 37, 48), np.uint8)
    scales = 2.0 ** rng.integers(-2, 3, (2, 3, 37, 3))
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(2, 3, 37, 96)
    exact = codes.view(jax.numpy.float4_e2m1fn).astype(float) * scales.repeat(32, -1)
    rows = operands.rows_for(rng, (23, 96), "bfloat16")
    arguments = (rows, second_of(ops.Mxfp4(pairs, scales.astype(jax.numpy.bfloat16))), sizes)
    actual = np.asarray(jax.jit(linear.product)(*arguments))
    operands.assert_runs(actual, operands.rounded(rows, "bfloat16"), exact[1], sizes)
    if jax.default_backend() != "gpu":
        # The interpreter copies its arguments.
        monkeypatch.setattr(trials, "_copies", lambda *_: False)
    assert linear.KERNEL.form_for(arguments, grouped.reference, jax.devices()[0]), linear.KERNEL.faults


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("count", "sizes"), [(1, None), (70, None), (23, [2, 0, 18])])
def test_a_gated_product_is_the_swiglu_of_a_plain_one(dtype, count, sizes):
    rng, sizes = np.random.default_rng(count), sizes and np.array(sizes, np.int32)
    stack = operands.matrices(rng, (2, *[3] * (sizes is not None), 70, 96), dtype)
    arguments = (operands.rows_for(rng, (count, 96), dtype), second_of(stack), sizes)
    expected = ops.swiglu(jax.jit(linear.product)(*arguments))
    # Its result is rounded to bfloat16.
    np.testing.assert_allclose(jax.jit(linear.GATED.run)(*arguments), expected, rtol=2**-8, atol=1e-20)


@settings(max_examples=4)
@given(
    tokens=st.integers(1, 20),
    older=st.sampled_from([0, 3, 70]),
    shared=st.integers(1, 5),
    channels=st.sampled_from([16, 64, 256]),
    page=st.sampled_from([7, 32]),
    pools=st.sampled_from([1, 2]),
    with_sinks=st.booleans(),
)
@example(tokens=140, older=0, shared=3, channels=32, page=32, pools=1, with_sinks=True)
def test_attention_at_any_shape(**shape):
    arguments, expected = operands.attention_case("bfloat16", capacity=300, **shape)
    mixed, fresh = jax.jit(attention.attend)(*arguments)
    np.testing.assert_allclose(mixed, expected, atol=2e-2)
    np.testing.assert_array_equal(fresh, arguments[1])


@pytest.mark.parametrize(
    "shape", [(6, 128, 128, True), (3, 64, 64, False), (10, 256, 64, True), (5, 16, 6, True)]
)
def test_heads_are_split_as_by_the_reference(shape):
    arguments = HeadsTrial(*shape).arguments()
    actual, expected = (jax.tree.leaves(jax.jit(x)(*arguments)) for x in (heads.split_heads, heads_reference))
    np.testing.assert_allclose(np.concatenate(actual, 2), np.concatenate(expected, 2), atol=1e-5)


@pytest.mark.parametrize("operation", [*DTYPES, "experts", "gated", "attention", "cache", "slopes"])
def test_a_kernel_passes_its_trial(operation, monkeypatch):
    rng, rows = np.random.default_rng(0), np.ones((16, 256), np.float32)
    kernel, reference = linear.KERNEL, linear_reference
    if operation == "attention":
        kernel, reference = attention.KERNEL, attention_reference
        arguments, _ = operands.attention_case("bfloat16", 4, 0, 4, 64, 32, 1, False)
    elif operation in ("cache", "slopes"):
        kernel = attention.CACHE if operation == "cache" else attention.SLOPES
        reference = functools.partial(
            attend_in_tiles if operation == "cache" else slopes_in_tiles, tiles.bounded
        )
        (queries, _, pages, *_), _ = operands.attention_case("bfloat16", 20, 0, 4, 64, 32, 1, False)
        arguments = (queries, pages)
    elif operation == "experts":
        reference = grouped.reference
        arguments = (rows, operands.matrices(rng, (4, 64, 256), "bfloat16"), np.zeros(4, np.int32))
    elif operation == "gated":
        kernel, reference = linear.GATED, gated.reference
        arguments = (rows, operands.matrices(rng, (64, 256), "bfloat16"))
    else:
        arguments = (rows, operands.matrices(rng, (64, 256), operation))
    if jax.default_backend() != "gpu":
        # The interpreter copies its arguments.
        monkeypatch.setattr(trials, "_copies", lambda *_: False)
    assert kernel.form_for(arguments, reference, jax.devices()[0]), kernel.faults
