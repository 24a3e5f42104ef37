"""A product and the SwiGLU after it, which a GPU does in one launch."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tts_jax.ops.dispatch import Operation
from tts_jax.ops.grouped import grouped_linear
from tts_jax.ops.linear import linear
from tts_jax.ops.matrices import InStack, LowRank, Matrix, Stored


def gates_and_units(projected: Float[Array, "... 2*I"]) -> tuple[Float[Array, "... I"], ...]:
    """Each unit's gate lies beside its input."""
    return jnp.unstack(projected.reshape(*projected.shape[:-1], -1, 2), axis=-1)


@functools.partial(jax.checkpoint, prevent_cse=False)
def swiglu(projected: Float[Array, "... 2*I"]) -> Float[Array, "... I"]:
    """Its gradient keeps the input alone, since computing the rest again is cheaper than storing it."""
    gates, units = gates_and_units(projected)
    return jax.nn.silu(gates) * units


def gated_linear(
    inputs: Float[Array, "B ... in"], weight: Matrix, sizes: Int[Array, " E"] | None = None
) -> Float[Array, "B ... out/2"]:
    """The `swiglu` of `linear`, or with `sizes` of `grouped_linear`. It may be in the weight's precision."""
    if isinstance(weight, LowRank):
        return swiglu(linear(inputs, weight))
    rows = inputs.reshape(-1, inputs.shape[-1])
    like = jax.ShapeDtypeStruct((len(rows), weight.shape[-2] // 2), jnp.float32)
    return _gated_linear(rows, weight, sizes, like=like).reshape(*inputs.shape[:-1], -1)


def reference(
    rows: Float[Array, "R in"], weight: Stored | InStack, sizes: Int[Array, " E"] | None = None
) -> Float[Array, "R out/2"]:
    return swiglu(linear(rows, weight) if sizes is None else grouped_linear(rows, weight, sizes))


_gated_linear = Operation(reference, composite=True, cuda="tts_jax.ops.cuda.linear:GATED")
