"""The product of activations with a weight matrix, where decoding spends nearly all its time."""

from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8

from tts_jax import hardware

_Weight = TypeVar("_Weight")

# With more rows, one loop runs out of registers; with more numbers in them, out of the first cache.
_ROWS_IN_ONE_LOOP, _NUMBERS_IN_ONE_LOOP = 4, 6144
# With more, the time goes to multiplying, which a CPU does faster in bfloat16.
_ROWS_AS_DIGITS = 32


class Quantised(NamedTuple):
    """The matrix `values * scales`, in half the bytes of bfloat16. Only its inputs have a gradient."""

    values: Int8[Array, "*E out in"]
    scales: Float[Array, "*E out 1"]

    @classmethod
    def of(cls, matrix: Float[Array, "*E out in"]) -> Self:
        matrix = matrix.astype(jnp.float32)
        scales = jnp.maximum(jnp.abs(matrix).max(-1, keepdims=True), 1e-30) / 127
        return cls(jnp.round(matrix / scales).astype(jnp.int8), scales)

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

    def widened(self) -> Float[Array, "*E out in"]:
        runs = self.values.astype(jnp.float32).reshape(*self.scales.shape, -1)
        return (runs * self.scales[..., None]).reshape(self.shape).astype(self.scales.dtype)


class LowRank(NamedTuple):
    """The matrix `base + up @ down`, with one correction (A = 1) or one for each row (A = B)."""

    base: Float[Array, "out in"] | Quantised | BlockScaled
    down: Float[Array, "A rank in"]
    up: Float[Array, "A out rank"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape


Matrix = Float[Array, "out in"] | LowRank | Quantised | BlockScaled


def project(inputs: Float[Array, "B N in"], weight: Matrix) -> Float[Array, "B N out"]:
    """Computes `inputs @ weight.T` in the weight's precision, with a float32 result."""
    if isinstance(weight, LowRank):
        groups = inputs.reshape(len(weight.down), -1, inputs.shape[-1])
        correction = groups @ weight.down.mT @ weight.up.mT
        return project(inputs, weight.base) + correction.reshape(*inputs.shape[:-1], -1)
    rows = inputs.reshape(-1, inputs.shape[-1])
    if isinstance(weight, BlockScaled):
        scales = jax.lax.platform_dependent(rows, weight.scales, cpu=_after, default=lambda _, same: same)
        weight = tied(weight._replace(scales=scales), rows).widened()
    outputs = _integer_product(rows, weight) if isinstance(weight, Quantised) else _product(rows, weight)
    return outputs.reshape(*inputs.shape[:-1], -1)


def precision_of(weight: Matrix) -> DTypeLike:
    if isinstance(weight, LowRank):
        return precision_of(weight.base)
    if isinstance(weight, Quantised):
        return jnp.bfloat16
    return (weight.scales if isinstance(weight, BlockScaled) else weight).dtype


def tied(weight: _Weight, inputs: Array) -> _Weight:
    """Keeps XLA from widening a whole matrix ahead of a loop, or once for all of its uses."""
    return jax.lax.optimization_barrier((weight, jax.lax.stop_gradient(inputs)))[0]


def _after(rows: Float[Array, "R in"], values: Array) -> Array:
    """The same values, unless `rows` starts with NaN. A barrier alone lets XLA widen all matrices at once."""
    return values * jnp.where(jnp.isnan(rows[0, 0]), 0, 1).astype(values.dtype)


def against_keys(queries: Float[Array, "B G N D"], keys: Float[Array, "B G T D"]) -> Float[Array, "B G N T"]:
    def plain() -> Array:
        return contract("bgnd,bgtd->bgnt", queries, keys)

    def keys_first() -> Array:
        """The CPU's kernel repacks its right operand."""
        return jax.lax.optimization_barrier(contract("bgtd,bgnd->bgtn", keys, queries.astype(keys.dtype))).mT

    pays = keys.size >= 2**19 and queries.shape[2] < 64
    return jax.lax.platform_dependent(cpu=keys_first if pays else plain, default=plain)


def contract(subscripts: str, left: Array, right: Array) -> Array:
    """An einsum in the dtype of `right` with a float32 result.

    XLA has no fast CPU kernel for a bfloat16 result, and accelerators round float32 operands
    unless they are asked not to.
    """
    precision = "highest" if right.dtype == jnp.float32 else "default"
    return jnp.einsum(
        subscripts, left.astype(right.dtype), right, precision=precision, preferred_element_type=jnp.float32
    )


@jax.custom_vjp
def _integer_product(rows: Float[Array, "R in"], weight: Quantised) -> Float[Array, "R out"]:
    return jax.lax.platform_dependent(rows, weight, cpu=_cpu_integer_product, default=_widened_product)


def _cpu_integer_product(rows: Array, weight: Quantised) -> Array:
    if len(rows) <= _ROWS_IN_ONE_LOOP and rows.size <= _NUMBERS_IN_ONE_LOOP:
        return _product_in_one_loop(rows, weight)
    if len(rows) > _ROWS_AS_DIGITS and hardware.cpu_multiplies_bfloat16():
        return _widened_product(rows, weight._replace(values=_after(rows, weight.values)))
    return _product_of_digits(rows, weight)


def _widened_product(rows: Array, weight: Quantised) -> Array:
    """An accelerator widens the values as it reads them."""
    return _product(rows, weight.values.astype(jnp.bfloat16)) * weight.scales.T


def _product_in_one_loop(rows: Array, weight: Quantised) -> Array:
    """Reads the matrix once, as it lies, where XLA's kernel would first repack it.

    XLA fuses a reduction of several operands into one loop, and LLVM vectorises sums of integers.
    """
    if len(rows) == 1:
        # A lone sum would be split into several passes.
        twice = _product_in_one_loop(jnp.concatenate([rows, -rows]), weight)
        return (twice[:1] - twice[1:]) / 2
    # The finest step at which no sum can overflow.
    steps = jnp.maximum(jnp.abs(rows).sum(-1, keepdims=True), 1e-20) * (127 / 2**30)
    # XLA would round the rows again for each output, but it never repeats a division. This one is by 1.
    whole = jax.lax.div(jnp.round(rows / steps).astype(jnp.int32), jnp.sign(steps).astype(jnp.int32))
    values = tied(weight.values, rows).astype(jnp.int32)
    terms = [values * row for row in whole]
    sums = jax.lax.reduce(terms, [jnp.int32(0)] * len(terms), lambda a, b: [*map(jnp.add, a, b)], [1])
    return jnp.stack(sums) * steps * weight.scales.T


def _product_of_digits(rows: Array, weight: Quantised) -> Array:
    """Rounds each row to two int8 digits, since one would lose all but its few largest channels."""
    high = Quantised.of(rows)
    low = jnp.round((rows / high.scales - high.values) * 254).astype(jnp.int8)
    sums = _library_product(jnp.concatenate([high.values, low]), weight.values, jnp.int32)
    return (sums[: len(rows)] + sums[len(rows) :] / 254) * high.scales * weight.scales.T


def _integer_product_backward(weight: Quantised, cotangent: Array) -> tuple[Array, None]:
    """As if the rows had not been rounded."""
    return contract("ro,oi->ri", cotangent * weight.scales.T, weight.values.astype(jnp.bfloat16)), None


_integer_product.defvjp(
    lambda rows, weight: (_integer_product(rows, weight), weight), _integer_product_backward
)


@jax.custom_vjp
def _product(rows: Float[Array, "R in"], weight: Float[Array, "out in"]) -> Float[Array, "R out"]:
    return jax.lax.platform_dependent(rows, weight, cpu=_cpu_product, default=_plain_product)


def _product_backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """Rounds the cotangent to the weight's dtype, where autodiff would widen the whole matrix."""
    rows, weight = saved
    weight_gradient = contract("ro,ri->oi", cotangent, rows.astype(weight.dtype))
    return contract("ro,oi->ri", cotangent, weight), weight_gradient.astype(weight.dtype)


_product.defvjp(lambda rows, weight: (_product(rows, weight), (rows, weight)), _product_backward)


def _plain_product(rows: Array, weight: Array) -> Array:
    return contract("ri,oi->ro", rows, weight)


def _cpu_product(rows: Array, weight: Array) -> Array:
    if weight.dtype != jnp.bfloat16:
        return _plain_product(rows, weight)
    if len(rows) == 1:
        # A single row misses XLA's fast kernel and takes ten times as long as two.
        return _cpu_product(jnp.pad(rows, ((0, 1), (0, 0))), weight)[:1]
    return _library_product(rows.astype(weight.dtype), weight, jnp.float32)


def _library_product(rows: Array, weight: Array, result: DTypeLike) -> Array:
    if rows.shape[1] >= 768 and len(rows) <= 64 and hardware.cpu_multiplies_bfloat16():
        # The kernel repacks its right operand on every call, so the small one goes there. The
        # barrier keeps XLA from swapping them back.
        transposed = jnp.einsum("oi,ri->or", weight, rows, preferred_element_type=result)
        return jax.lax.optimization_barrier(transposed).T
    return jnp.einsum("ri,oi->ro", rows, weight, preferred_element_type=result)
