"""The product of activations with a weight matrix, where decoding spends nearly all its time."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tts_jax.ops.cpu import calls
from tts_jax.ops.dispatch import Operation
from tts_jax.ops.matrices import BlockScaled, InStack, LowRank, Matrix, Quantised, Stored, precision, sliced


def linear(inputs: Float[Array, "B ... in"], weight: Matrix) -> Float[Array, "B ... out"]:
    """Computes `inputs @ weight.T` in the weight's precision, with a float32 result.

    On a CPU a row of zeros costs nothing, so padding should be zeros.
    """
    if isinstance(weight, LowRank):
        groups = inputs.reshape(len(weight.down), -1, inputs.shape[-1])
        # A transposed factor would be kept for the gradient, as a copy for each layer.
        correction = jnp.einsum("anr,aor->ano", jnp.einsum("ani,ari->anr", groups, weight.down), weight.up)
        return linear(inputs, weight.base) + correction.reshape(*inputs.shape[:-1], -1)
    rows = inputs.reshape(-1, inputs.shape[-1]).astype(jnp.float32)
    like = jax.ShapeDtypeStruct((len(rows), weight.shape[0]), jnp.float32)
    return _linear(rows, weight, like=like).reshape(*inputs.shape[:-1], -1)


def lookup(table: Stored, tokens: Int[Array, "..."]) -> Float[Array, "... H"]:
    """Rows of an embedding table in float32. An id past its end reads the last row."""
    # Without the barrier, XLA converts the whole table ahead of any loop around this.
    table, tokens = jax.lax.optimization_barrier((table, tokens))
    rows = jax.tree.map(lambda part: jnp.take(part, tokens, axis=0, mode="clip"), table)
    return rows.values * rows.scales if isinstance(rows, Quantised) else rows.astype(jnp.float32)


def contract(subscripts: str, left: Array, right: Array) -> Array:
    """An einsum in the dtype of `right` with a float32 result.

    Accelerators round float32 operands unless they are asked not to.
    """
    precision = "highest" if right.dtype == jnp.float32 else "default"
    return jnp.einsum(
        subscripts, left.astype(right.dtype), right, precision=precision, preferred_element_type=jnp.float32
    )


@jax.custom_vjp
def reference(rows: Float[Array, "R in"], weight: Stored | InStack) -> Float[Array, "R out"]:
    matrix, scales = _widened(weight, rows)
    return contract("ri,oi->ro", rows, matrix) * scales


def transposed_reference(rows: Float[Array, "R out"], weight: Stored | InStack) -> Float[Array, "R in"]:
    matrix, scales = _widened(weight, rows)
    return contract("ro,oi->ri", rows * scales, matrix)


def _widened(
    weight: Stored | InStack, rows: Array
) -> tuple[Float[Array, "out in"], Float[Array, "1 out"] | float]:
    """The matrix in its precision, and the scales that are still to be applied."""
    weight = sliced(weight)
    if isinstance(weight, Quantised):
        return weight.values.astype(jnp.bfloat16), jax.lax.stop_gradient(weight.scales.T)
    if isinstance(weight, BlockScaled):
        # Without the barrier, XLA dequantises ahead of any loop around this.
        return jax.lax.optimization_barrier((weight, jax.lax.stop_gradient(rows)))[0].dequantised(), 1.0
    return weight, 1.0


def _backward(saved: tuple[Array, Stored | InStack], cotangent: Float[Array, "R out"]) -> tuple[Array, Any]:
    """Rounds the cotangent to the weight's precision, where autodiff would convert the whole matrix."""
    rows, weight = saved
    own, dtype = weight.value if isinstance(weight, InStack) else weight, precision(weight)
    gradient: Any = None
    if not isinstance(own, Quantised):
        like = jax.ShapeDtypeStruct(weight.shape, jnp.float32)
        gradient = _transposed(cotangent.T, rows.astype(dtype), like=like).astype(dtype)
    if isinstance(own, BlockScaled):
        (gradient,) = jax.vjp(BlockScaled.dequantised, own)[1](gradient)
    nothing: Any = None
    by_part = InStack(gradient, nothing, nothing) if isinstance(weight, InStack) else gradient
    return _transposed(cotangent, weight, like=rows), by_part


reference.defvjp(lambda rows, weight: (reference(rows, weight), (rows, weight)), _backward)

_linear = Operation(reference, cpu=calls.linear, cuda="tts_jax.ops.cuda.linear:KERNEL")
_transposed = Operation(transposed_reference, cpu=calls.transposed)
