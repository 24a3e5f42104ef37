"""The kernels alone, at the shapes of SmolLM2-1.7B."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import typer
from jaxtyping import Array, Float

from benchmarks import tables
from benchmarks.bandwidth import Bandwidth
from benchmarks.tables import Positive, Rows
from tts_jax import ops
from tts_jax.bench.timing import median_seconds
from tts_jax.models.cache import PAGE_SIZE, fixed_table
from tts_jax.models.quantisation import MXFP4_RUN

_HEADS, _HEAD_SIZE = 32, 64


def measure(
    layers: Positive = 24,
    width: Positive = 2048,
    context: Positive = 1024,
    deferred: Annotated[bool, typer.Option("--deferred", help="Also time MXFP4 and gradients.")] = False,
) -> Rows:
    """Billions of multiply-adds and of bytes a second, in a scan over stacked layers."""
    bandwidth = Bandwidth()
    matrices = jax.device_put(np.ones((layers, 8 * width, width), jnp.bfloat16))
    quantised = ops.Quantised(matrices.astype(jnp.int8), jnp.ones((layers, 8 * width, 1)))
    table = fixed_table(1, context, 1)
    pool = jnp.ones((1, layers, table.size, _HEADS, PAGE_SIZE, _HEAD_SIZE), jnp.bfloat16)
    cases = {
        "linear, bfloat16": (_products, matrices),
        "linear, int8": (_products, quantised),
        "attention": (_attention, ops.Pages(pool, pool + 1)),
    }
    if deferred:
        scales = jnp.ones((layers, 8 * width, width // MXFP4_RUN), jnp.bfloat16)
        packed = ops.Mxfp4(jnp.ones((layers, 8 * width, width // 2), jnp.uint8), scales)
        cases |= {
            "linear, MXFP4": (_products, packed),
            "its input's gradient, bfloat16": (_gradients, matrices),
            "its input's gradient, int8": (_gradients, quantised),
        }
    for name, (run, held) in cases.items():
        arrays = jax.tree.leaves(held)
        terms = 2 * pool.size if run is _attention else matrices.size
        for rows in (1, 4, 16, 32, 256):
            seconds = median_seconds(run, held, jnp.ones((rows, width)))
            yield {
                "kernel": name,
                "rows": rows,
                "multiply-adds": rows * terms / seconds / 1e9,
                "bytes": sum(each.nbytes for each in arrays) / seconds / 1e9,
                "bandwidth": bandwidth.measure() / 1e9,
            }


@jax.jit
def _products(stack: ops.Stored, rows: Float[Array, "R H"]) -> Float[Array, "layers R"]:
    def layer(scanned: tuple[Array, Array]) -> Array:
        return ops.linear(rows, ops.InStack(scanned[0], stack, scanned[1]))[:, 0]

    return jax.lax.map(layer, (stack, jnp.arange(stack.shape[0])))


@jax.jit
def _gradients(stack: ops.Stored, rows: Float[Array, "R H"]) -> Float[Array, "R H"]:
    """The forward pass is dropped, as nothing reads its result."""
    return jax.grad(lambda rows: _products(stack, rows).sum())(rows)


@jax.jit
def _attention(pages: ops.Pages, rows: Float[Array, "R H"]) -> Float[Array, "layers R"]:
    (_, layers, columns, *_), count = pages.keys.shape, len(rows)
    heads = jnp.broadcast_to(rows[None, :, :1, None], (1, count, _HEADS, _HEAD_SIZE))
    ends = jnp.full((1, count), columns * PAGE_SIZE)
    visible = ops.Visible(jnp.arange(columns)[None], 0 * ends, ends, jnp.eye(count, dtype=bool)[None])

    def layer(index: Array) -> Array:
        return ops.attention(heads, ops.KeyValues(heads, heads), pages, index, visible)[0][0, :, 0, 0]

    return jax.lax.map(layer, jnp.arange(layers))


if __name__ == "__main__":
    tables.run(measure)
