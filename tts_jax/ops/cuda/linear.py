"""The product of rows with a matrix, or of runs of rows with their experts' matrices.

The kernel reads the stack of weights where it lies, and widens int8, FP8 and MXFP4 in registers.
"""

import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from tts_jax.ops.cuda import launch
from tts_jax.ops.matrices import InStack, Stored, parts, precision
from tts_jax.ops.trial_inputs import ProductTrial
from tts_jax.ops.trials import Kernel


class Tile(NamedTuple):
    """What one program multiplies in one step, and how."""

    rows: int
    outputs: int
    inputs: int
    warps: int = 4
    stages: int = 4

    @classmethod
    def of(cls, rows: Float[Array, "R in"], weight: Stored | InStack, *_: Array) -> Self:
        (*experts, _outputs, inputs), scales = weight.shape, parts(weight)[1]
        # Some experts get far more than their share of the rows.
        load = 2 * len(rows) // experts[0] if experts else len(rows)
        size = launch.side(load, most=128)
        # Few rows are bound by memory, so narrow tiles keep every core reading.
        tile = cls(size, 32, 256) if size < 64 else cls(64, 32, 128) if size == 64 else cls(128, 128, 64, 8)
        run = inputs if scales is None else inputs // scales.shape[-1]
        return tile._replace(inputs=math.gcd(run, tile.inputs))


def product(
    rows: Float[Array, "R in"],
    weight: Stored | InStack,
    sizes: Int[Array, " E"] | None = None,
    tile: Tile | None = None,
    gated: bool = False,
) -> Float[Array, "R out"]:
    """As `grouped_linear`, or with no `sizes` as `linear`. If `gated`, it is as `gated_linear`."""
    (count, inputs), outputs, tile = rows.shape, weight.shape[-2], tile or Tile.of(rows, weight)
    (values, scales, layer), experts = parts(weight), 1 if sizes is None else len(sizes)
    # Each expert, and the rows left over, may leave one tile part empty.
    tiles = triton.cdiv(count, tile.rows) if sizes is None else min(count, experts + 1 + count // tile.rows)
    stage_bytes = tile.inputs * (2 * tile.rows + values.dtype.itemsize * tile.outputs)
    # The next product would round its inputs, in a launch of its own.
    width, dtype = (outputs // 2, precision(weight)) if gated else (outputs, jnp.dtype(jnp.float32))
    return launch.launch(
        _multiply,
        (tiles, triton.cdiv(outputs, tile.outputs)),
        jax.ShapeDtypeStruct((count, width), dtype),
        *(rows.astype(precision(weight)), values, scales, sizes, layer),
        COUNT=count,
        OUTPUTS=outputs,
        INPUTS=inputs,
        RUNS=0 if scales is None else scales.shape[-1],
        EXPERTS=experts,
        TILE_ROWS=tile.rows,
        TILE_OUTPUTS=tile.outputs,
        TILE_INPUTS=tile.inputs,
        GATED=gated,
        num_warps=tile.warps,
        num_stages=launch.stages(tile.stages, stage_bytes),
    ).astype(jnp.float32)


@triton.jit
def _multiply(
    rows: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    sizes: tl.tensor,
    layer: tl.tensor,
    results: tl.tensor,
    COUNT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    RUNS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """One tile of rows by some outputs. Each row of a matrix has `RUNS` scales."""
    matrix = tl.load(layer).to(tl.int64) * EXPERTS
    if sizes is None:
        start, end, steps = tl.program_id(0) * TILE_ROWS, COUNT, INPUTS // TILE_INPUTS
    else:
        expert, start, end = _rows_of(tl.program_id(0), sizes, EXPERTS, TILE_ROWS)
        matrix += tl.minimum(expert, EXPERTS - 1)
        end = tl.where(expert < EXPERTS, tl.minimum(end, COUNT), COUNT)
        steps = tl.where(expert < EXPERTS, INPUTS // TILE_INPUTS, 0)
    own = (start + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    # Outputs past the end of a matrix repeat its last.
    lines = matrix * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)
    total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for step in range(steps):
        channels = step * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
        inputs = tl.load(rows + own * INPUTS + channels[None, :], own < end, other=0.0)
        if values.dtype.element_ty == tl.uint8:
            pairs = step * (TILE_INPUTS // 2) + tl.arange(0, TILE_INPUTS // 2)
            codes = tl.load(values + tl.trans(lines) * (INPUTS // 2) + pairs[None, :]).to(tl.int32)
            weights = tl.trans(_e2m1(tl.interleave(codes, codes >> 4))).to(inputs.dtype)
        else:
            weights = tl.load(values + lines * INPUTS + channels[:, None]).to(inputs.dtype)
        if RUNS > 1:
            factors = tl.load(scales + lines * RUNS + step * TILE_INPUTS // (INPUTS // RUNS))
            total += tl.dot(inputs, weights) * factors.to(tl.float32)
        else:
            total = tl.dot(inputs, weights, total)
    if RUNS == 1:
        total *= tl.load(scales + lines).to(tl.float32)
    if GATED:
        gates, units = tl.split(tl.reshape(total, (TILE_ROWS, TILE_OUTPUTS // 2, 2)))
        total = gates / (1 + tl.exp(-gates)) * units
    width = OUTPUTS // 2 if GATED else OUTPUTS
    places = tl.program_id(1) * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    tl.store(results + own * width + places, total, (own < end) & (places < width))


@triton.jit
def _e2m1(codes: tl.tensor) -> tl.tensor:
    """The float in the low four bits of each, as `Mxfp4` decodes it."""
    sizes = codes & 7
    bits = tl.where(sizes < 2, sizes * (126 << 23), (sizes << 22) + (126 << 23))
    return (bits | (codes & 8) << 28).to(tl.float32, bitcast=True)


@triton.jit
def _rows_of(tile: tl.tensor, sizes: tl.tensor, EXPERTS: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """A tile's expert, its first row and the end of its run. Tiles past the runs take the rows left over."""
    numbers = tl.arange(0, triton.next_power_of_2(EXPERTS + 1))
    runs = tl.load(sizes + numbers, numbers < EXPERTS, other=0)
    tiles = tl.cdiv(runs, SIZE)
    last = tl.cumsum(tiles)
    before, through = last <= tile, last - tiles <= tile
    start = tl.sum(tl.where(before, runs, 0)) + (tile - tl.sum(tl.where(before, tiles, 0))) * SIZE
    return tl.sum(before.to(tl.int32)), start, tl.sum(tl.where(through, runs, 0))


def _trial(rows: Array, weight: Stored | InStack, sizes: Array | None = None) -> ProductTrial | None:
    """A small product that has the same tile."""
    tile, has_runs = Tile.of(rows, weight), parts(weight)[0].dtype.name.startswith(("float8", "uint8"))
    if not len(rows) or tile.inputs < 2 * launch.SMALLEST or precision(weight) == jnp.float32:
        return None
    load, matrix = tile.rows + 3, (2 * tile.outputs + 8, 6 * tile.inputs)
    count, shape = (load, matrix) if sizes is None else (3 * load, (6, *matrix))
    return ProductTrial.like(weight, count, shape, runs=3 if has_runs else 1)


KERNEL = Kernel("The Triton kernel for products", product, Tile.of, _trial)
GATED = Kernel(
    "The Triton kernel for gated products", functools.partial(product, gated=True), Tile.of, _trial
)
