import functools

import jax
import numpy as np
import pytest

from tts_jax.models import experts

RNG = np.random.default_rng(0)
MATRICES = tuple(RNG.standard_normal(shape, np.float32) for shape in [(11, 5, 7), (11, 5, 7), (11, 7, 5)])
ROWS = RNG.standard_normal((9, 7), np.float32)


def one_by_one(rows, chosen):
    def expert(row, number):
        gate, up, down = (jax.numpy.asarray(matrix)[number] for matrix in MATRICES)
        return down @ (jax.nn.silu(gate @ row) * (up @ row)) * (number >= 0) * (number < 11)

    return jax.vmap(jax.vmap(expert, (None, 0)))(rows, chosen)


@pytest.mark.parametrize(
    ("run", "size"), [(experts._in_turn, 4), (experts._together, 1), (experts._together, 4)]
)
def test_each_devices_tiles_give_each_choice_its_own_expert(run, size):
    tiled = functools.partial(experts._in_tiles, run, size, jax.device_put(MATRICES))

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradient(function, chosen):
        outputs, backward = jax.vjp(lambda rows: function(rows, chosen), ROWS)
        return outputs, *backward(outputs)

    # Spread out, all alike, partly on other devices, and wholly so.
    for low, high in [(0, 11), (3, 4), (-5, 16), (11, 20)]:
        chosen = np.random.default_rng(low + 5).integers(low, high, (9, 3))
        for ours, expected in zip(
            with_gradient(tiled, chosen), with_gradient(one_by_one, chosen), strict=True
        ):
            np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_no_product_spans_the_experts(platform):
    module = experts.Experts(count=37, size=8, inner_size=6)
    exported = jax.export.export(jax.jit(lambda *inputs: module(*inputs)), platforms=[platform])
    program = exported(np.ones((2, 8), np.float32), np.ones((2, 3), np.int32))
    products = [line for line in program.mlir_module().splitlines() if "dot_general" in line]
    assert products
    assert not [line for line in products if "37x" in line]
