"""Joins the quantised matrices of a checkpoint to their scales."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from tts_jax.errors import CheckpointError
from tts_jax.loading.files import BYTES, FLOAT_TYPES, FP8, OnDisk
from tts_jax.models import sharding
from tts_jax.models.network import INTEGER_TENSORS
from tts_jax.models.quantisation import MXFP4_RUN, Quantisation
from tts_jax.ops import BlockScaled, Mxfp4

_BLOCKS = "_blocks"
# The scales of MXFP4 are exponents alone (e8m0).
_POWERS = np.append(np.exp2(np.arange(-127.0, 128)), np.nan).astype(np.float32)


def with_scales(tensors: Mapping[str, OnDisk], form: Quantisation | None) -> dict[str, Any]:
    """Every row gets its own scales, so that a matrix can be cut anywhere."""
    joined: dict[str, Any] = dict(tensors)
    for name, tensor in tensors.items() if form else ():
        assert form
        if (scales := (matrix := name.removesuffix(_BLOCKS)) + form.scales) not in tensors:
            continue
        if form.format == "MXFP4" and name.endswith(_BLOCKS):
            joined[matrix] = _mxfp4(name, joined.pop(name), joined.pop(scales))
        elif form.format == "FP8" and tensor.kind == FP8:
            joined[name] = _fp8(name, tensor, joined.pop(scales), form.block)
    for name, tensor in joined.items():
        if isinstance(tensor, OnDisk) and tensor.kind not in FLOAT_TYPES and name not in INTEGER_TENSORS:
            raise CheckpointError(
                f"{name} is quantised as {tensor.kind}, which is not supported without the scales that "
                "a quantization_config names; use an unquantised copy with --quantize int8"
            )
    return joined


def divisible(tensor: Any, mesh: jax.sharding.Mesh | None) -> Any:
    """Shortens the runs of scales until none lies across two devices."""
    if not (mesh and isinstance(tensor, BlockScaled)):
        return tensor
    scales: Any = tensor.scales
    *leading, runs = scales.shape
    finer = math.lcm(runs, math.gcd(tensor.shape[-1], sharding.tensor_ways(mesh)))
    return tensor._replace(scales=scales.spread((*leading, finer), (*[1] * len(leading), finer // runs)))


def _fp8(name: str, values: OnDisk, scales: OnDisk, block: tuple[int, int]) -> BlockScaled:
    *experts, rows, columns = values.shape
    height, width = block[0], block[1] or columns
    if scales.shape != (*experts, -(-rows // height), -(-columns // width)):
        raise CheckpointError(
            f"the scales of {name} have shape {scales.shape}, for blocks of {height, width}"
        )
    run = math.gcd(columns, width)
    repeats = (*[1] * len(experts), height, width // run)
    return BlockScaled._make((values, scales.spread((*experts, rows, columns // run), repeats)))


def _mxfp4(name: str, blocks: OnDisk, scales: OnDisk) -> Mxfp4:
    fits = len(scales.shape) == 3 and blocks.shape == (*scales.shape, MXFP4_RUN // 2)
    if not fits or {blocks.kind, scales.kind} != {BYTES}:
        raise CheckpointError(
            f"{name} is {blocks.kind} of shape {blocks.shape} with scales in {scales.kind} of shape "
            f"{scales.shape}, which is not MXFP4"
        )
    return Mxfp4._make((blocks.merged(), scales.looked_up(_POWERS)))
