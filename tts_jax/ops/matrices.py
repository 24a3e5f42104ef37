"""The forms in which a weight matrix is held. Each is a pytree, and may have leading axes."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int8


class Quantised(NamedTuple):
    """The matrix `values * scales`, in half the bytes of bfloat16. Only its inputs have a gradient."""

    values: Int8[Array, "*E out in"]
    scales: Float[Array, "*E out 1"]

    @classmethod
    def of(cls, matrix: Float[Array, "*E out in"]) -> Self:
        """Keeps a NumPy array in NumPy, so that loading compiles nothing."""
        matrix, xp = matrix.astype(jnp.float32), matrix.__array_namespace__()
        scales = xp.maximum(xp.abs(matrix).max(-1, keepdims=True), 1e-30) / 127
        return cls(xp.round(matrix / scales).astype(jnp.int8), scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


class BlockScaled(NamedTuple):
    """A matrix in FP8, with a scale for each of G equal runs of a row. The scales' dtype is its precision."""

    values: Float[Array, "*E out in"]
    scales: Float[Array, "*E out G"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def dequantised(self) -> Float[Array, "*E out in"]:
        runs = self._unscaled().reshape(*self.scales.shape, -1)
        return (runs * self.scales[..., None]).reshape(self.shape).astype(self.scales.dtype)

    def _unscaled(self) -> Float[Array, "..."]:
        return self.values.astype(jnp.float32)


class Mxfp4(BlockScaled):
    """Each byte of `values` [*E, out, in/2] holds two 4-bit floats (e2m1), the first in its low half."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], 2 * self.values.shape[-1])

    def _unscaled(self) -> Float[Array, "*E out in/2 2"]:
        codes = self.values.astype(jnp.int32)[..., None] >> np.array([0, 4], np.int32)
        sizes = codes & 7
        # From 1 on, the exponent and the mantissa need only move to their places in a float32.
        bits = jnp.where(sizes < 2, sizes * (126 << 23), (sizes << 22) + (126 << 23))
        return jax.lax.bitcast_convert_type(bits | (codes & 8) << 28, jnp.float32)


Stored = Float[Array, "*E out in"] | Quantised | BlockScaled


class InStack(NamedTuple):
    """One layer's matrix, `value`, which is `stack[layer]`.

    A kernel reads the stack where it lies, so XLA drops the slice. Gradients go through the slice.
    """

    value: Stored
    stack: Stored
    layer: Int[Array, ""]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape


class LowRank(NamedTuple):
    """The matrix `base + up @ down`, with one correction (A = 1) or one for each row (A = B)."""

    base: Stored | InStack
    down: Float[Array, "*layers A rank in"]
    up: Float[Array, "*layers A out rank"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape


Matrix = Stored | InStack | LowRank


def parts(weight: Stored | InStack) -> tuple[Array, Array | None, Int[Array, ""]]:
    """The values and any scales as they lie in memory, and the layer if they are those of a whole stack."""
    stack, layer = (weight.stack, weight.layer) if isinstance(weight, InStack) else (weight, 0)
    values, scales = stack if isinstance(stack, Quantised | BlockScaled) else (stack, None)
    return values, scales, jnp.int32(layer)


def precision(weight: Stored | InStack) -> np.dtype:
    """The dtype to which the inputs of its products are rounded."""
    values, scales, _ = parts(weight)
    return (
        jnp.dtype(jnp.bfloat16) if values.dtype == jnp.int8 else (values if scales is None else scales).dtype
    )


def dequantised(weight: Stored) -> Float[Array, "*E out in"]:
    """In float32."""
    if isinstance(weight, Quantised):
        return weight.values * jax.lax.stop_gradient(weight.scales)
    return (weight.dequantised() if isinstance(weight, BlockScaled) else weight).astype(jnp.float32)


def sliced(weight: Stored | InStack) -> Stored:
    if not isinstance(weight, InStack):
        return weight
    return jax.tree.map(lambda value, stack: _slice(value, stack, weight.layer), weight.value, weight.stack)


@jax.custom_jvp
def _slice(value: Array, stack: Array, layer: Int[Array, ""]) -> Array:
    def behind_barrier() -> Array:
        """A CPU slices a narrow float in a wider one, and would convert the whole stack ahead of the loop."""
        held, place = jax.lax.optimization_barrier((stack, layer))
        return held[place]

    return jax.lax.platform_dependent(cpu=behind_barrier, default=lambda: value)


_slice.defjvps(lambda change, *_: change, None, None)
