"""Each operation as a call of its kernel. It gives None where there is no kernel for its arguments."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tts_jax.ops.cpu import library, machines
from tts_jax.ops.cpu.attention import LARGEST_HEAD, Attention
from tts_jax.ops.cpu.constant_cache import Cached, Slopes
from tts_jax.ops.cpu.formats import FORMATS, Format, Mxfp4
from tts_jax.ops.cpu.linear import Linear
from tts_jax.ops.cpu.pages import Write, Zeros
from tts_jax.ops.cpu.transposed import COLUMNS, Transposed
from tts_jax.ops.cpu.vocabulary import Largest, LogSumExp, Softmax
from tts_jax.ops.matrices import InStack, Stored, parts

if TYPE_CHECKING:
    from tts_jax.ops.pages import KeyValues, Pages, Visible

_NOTHING = np.zeros(0, np.float32)


def linear(
    rows: Float[Array, "R in"], weight: Stored | InStack, sizes: Int[Array, " E"] | None = None
) -> Array | None:
    values, scales, _ = parts(weight)
    (count, inputs), format = rows.shape, _format(values.dtype)
    if values.dtype == jnp.uint8 and scales is not None and (machine := machines.chosen()):
        # In float32, inputs must not be rounded.
        fits = scales.dtype == jnp.bfloat16 and scales.shape[-1] * Linear(Mxfp4(machine)).step == inputs
        format = Mxfp4(machine) if fits else None
    if not (format and rows.size and values.size) or inputs % (kernel := Linear(format)).step:
        return None
    groups = np.array([count], np.int32) if sizes is None else sizes
    scratch = kernel.scratch_shapes(count, inputs, len(groups))
    return _multiply(kernel, (count, values.shape[-2]), scratch, rows, weight, groups)


def transposed(rows: Float[Array, "R out"], weight: Stored | InStack) -> Array | None:
    values = parts(weight)[0]
    if not ((format := _format(values.dtype)) and rows.size) or values.shape[-1] < COLUMNS:
        return None
    kernel = Transposed(format)
    return _multiply(kernel, (len(rows), values.shape[-1]), kernel.scratch_shapes(*rows.shape), rows, weight)


def attention(
    queries: Float[Array, "B N heads D"],
    fresh: "KeyValues",
    pages: "Pages",
    layer: Int[Array, ""],
    visible: "Visible",
    earlier: "KeyValues | None",
    sinks: Float[Array, " heads"] | None,
) -> tuple[Array, ...] | None:
    if not (format := _attention_format(pages)):
        return None
    dense = (*fresh, *(earlier or (_NOTHING, _NOTHING)))
    *before, starts, ends = _over_cache(queries, pages, layer, visible)
    arguments = (*before, *dense, starts, ends, visible.dense.astype(bool))
    sinks_or_none = _NOTHING if sinks is None else sinks
    return _call(Attention(format), [queries, *fresh], *arguments, sinks_or_none, aliases={5: 1, 6: 2})


def cached(
    queries: Float[Array, "B N heads D"], pages: "Pages", layer: Int[Array, ""], visible: "Visible"
) -> tuple[Array, Array] | None:
    if not (format := _attention_format(pages)):
        return None
    like = [queries, jax.ShapeDtypeStruct((*queries.shape[:-1], 2), jnp.float32)]
    mixed, sums = _call(Cached(format), like, *_over_cache(queries, pages, layer, visible))
    return mixed, sums[..., :1] + jnp.log(sums[..., 1:])


def slopes(
    queries: Float[Array, "B N heads D"],
    pages: "Pages",
    layer: Int[Array, ""],
    visible: "Visible",
    *more: Float[Array, "B N heads _"],
) -> Array | None:
    if not (format := _attention_format(pages)):
        return None
    return _call(Slopes(format), [queries], *_over_cache(queries, pages, layer, visible), *more)[0]


def write(pages: "Pages", table: Array, entries: "KeyValues", slots: Array) -> tuple[Array, ...] | None:
    if not (format := _format_of(pages)):
        return None
    return _call(Write(format), [*pages], *pages, table, *entries, slots, aliases={0: 0, 1: 1})


def zeros(like: jax.ShapeDtypeStruct) -> tuple[Array, ...] | None:
    format = _format(like.dtype)
    return _call(Zeros(format), [like]) if format else None


def softmax(logits: Float[Array, "R V"], temperatures: Float[Array, " R"]) -> tuple[Array, ...] | None:
    format = _format(logits.dtype)
    return _call(Softmax(format), [logits], logits, temperatures) if format and logits.size else None


def logsumexp(logits: Float[Array, "R V"]) -> Array | None:
    if not (format := _format(logits.dtype)):
        return None
    peaks, totals = _call(
        LogSumExp(format), [jax.ShapeDtypeStruct(logits.shape[:1], logits.dtype)] * 2, logits
    )
    return peaks + jnp.log(totals)


def largest(count: int, values: Float[Array, "R V"]) -> tuple[Array, ...] | None:
    format = _format(values.dtype)
    like = [jax.ShapeDtypeStruct((len(values), count), dtype) for dtype in (jnp.float32, jnp.int32)]
    return _call(Largest(format), like, values) if format and count else None


def _multiply(
    kernel: library.Kernel,
    shape: tuple[int, int],
    scratch: list[tuple[int, ...]],
    rows: Array,
    weight: Stored | InStack,
    *more: Any,
) -> Array:
    values, scales, layer = parts(weight)
    like = [jax.ShapeDtypeStruct(shape, jnp.float32), *(jax.ShapeDtypeStruct(x, jnp.int32) for x in scratch)]
    factors = _NOTHING if scales is None else scales
    if not isinstance(kernel.format, Mxfp4):
        factors = factors.astype(np.float32)
    return _call(kernel, like, rows, values, factors, layer, *more)[0]


def _format(dtype: np.dtype) -> Format | None:
    machine = machines.chosen()
    return FORMATS[dtype.name](machine) if machine and dtype.name in FORMATS else None


def _format_of(pages: "Pages") -> Format | None:
    """A head must be whole words."""
    return _format(pages.keys.dtype) if pages.keys.size and pages.keys.shape[-1] % 2 == 0 else None


def _attention_format(pages: "Pages") -> Format | None:
    return _format_of(pages) if pages.keys.shape[-1] <= LARGEST_HEAD else None


def _over_cache(queries: Array, pages: "Pages", layer: Array, visible: "Visible") -> tuple[Array, ...]:
    table, starts, ends = (each.astype(jnp.int32) for each in visible[:3])
    return *pages, table, layer, queries, starts, ends


def _call(kernel: library.Kernel, like: list[Any], *arguments: Any, aliases: Any = None) -> tuple[Array, ...]:
    library.load(kernel)
    results = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in like]
    return tuple(jax.ffi.ffi_call(library.name(kernel), results, input_output_aliases=aliases)(*arguments))
