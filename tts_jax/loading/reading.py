"""Copies tensors from disk to the devices: each value once, and only the slices that this process holds."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from tts_jax.loading.files import BYTES, FP8, Index, OnDisk
from tts_jax.models import sharding
from tts_jax.models.config import ModelConfig
from tts_jax.models.network import INTEGER_TENSORS, Tensors, is_matrix
from tts_jax.ops import Quantised
from tts_jax.system.progress import Advance

# In values: what a thread maps and copies at once, and what it quantises within its core's cache.
_PIECE, _BLOCK = 2**22, 2**16
_MOST_THREADS = 16

_Ranges = tuple[range, ...]


@dataclasses.dataclass(frozen=True)
class _Shards:
    """An array whose slices are read when they are asked for."""

    shape: tuple[int, ...]
    read: Callable[[Index], np.ndarray]

    def placed(self, place: jax.sharding.Sharding | None = None) -> jax.Array:
        whole = (slice(None),) * len(self.shape)
        if place is None:
            return jax.device_put(self.read(whole))
        return jax.make_array_from_callback(self.shape, place, lambda index: self.read(index or whole))


def read_tensors(
    tensors: Mapping[str, Any],
    config: ModelConfig,
    dtype: DTypeLike,
    advance: Advance,
    mesh: jax.sharding.Mesh | None,
    int8: bool,
) -> Tensors:
    """Beside what the devices have, the host holds one tensor at a time."""
    total = sum(math.prod(x.shape) for x in jax.tree.leaves(tensors))

    def in_pieces(tensor: OnDisk, ranges: _Ranges, copy: Callable[[Index, _Ranges], None]) -> None:
        pieces = list(tensor.pieces(ranges, _PIECE))
        for (_, piece), _ in zip(pieces, threads.map(lambda each: copy(*each), pieces), strict=True):
            advance(math.prod(map(len, piece)) / total)

    def plain(tensor: OnDisk, wanted: DTypeLike) -> _Shards:
        @functools.cache
        def read(ranges: _Ranges) -> np.ndarray:
            values = _aligned(ranges, tensor.dtype if tensor.kind in (FP8, BYTES) else wanted)
            in_pieces(tensor, ranges, lambda index, piece: tensor.fill(values[index], piece))
            return values

        return _Shards(tensor.shape, lambda index: read(tensor.ranges(index)))

    def quantised(tensor: OnDisk) -> Any:
        # A scale depends on a whole row, even where this process keeps only a part of it.
        @functools.cache
        def read(ranges: _Ranges) -> tuple[np.ndarray, np.ndarray]:
            values, scales = _aligned(ranges, np.int8), _aligned((*ranges[:-1], range(1)), np.float32)
            in_pieces(
                tensor, ranges, lambda at, piece: _quantise(tensor.read(piece, dtype), values[at], scales[at])
            )
            return values, scales

        def shard(part: int, index: Index) -> np.ndarray:
            return read(tensor.ranges(index[:-1]))[part][..., index[-1]]

        shapes = (tensor.shape, (*tensor.shape[:-1], 1))
        return Quantised._make(_Shards(x, functools.partial(shard, part)) for part, x in enumerate(shapes))

    def load(name: str, tensor: Any) -> Any:
        if int8 and isinstance(tensor, OnDisk) and is_matrix(name, tensor.shape):
            shards = quantised(tensor)
        else:
            shards = jax.tree.map(lambda x: plain(x, np.int32 if name in INTEGER_TENSORS else dtype), tensor)
        places = [sharding.shardings(mesh, {name: shards}, config)[name]] if mesh else []
        return jax.block_until_ready(jax.tree.map(_Shards.placed, shards, *places))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        return {name: load(name, tensors[name]) for name in sorted(tensors)}


def _quantise(matrix: np.ndarray, values: np.ndarray, scales: np.ndarray) -> None:
    rows, values, scales = (x.reshape(-1, x.shape[-1]) for x in (matrix, values, scales))
    step = max(_BLOCK // rows.shape[1], 1)
    # A row that is not finite gets a scale that is not, whatever its values become.
    with np.errstate(invalid="ignore"):
        for block in (slice(start, start + step) for start in range(0, len(rows), step)):
            values[block], scales[block] = Quantised.of(rows[block])  # type: ignore[arg-type]


def _aligned(ranges: Sequence[range], dtype: DTypeLike) -> np.ndarray:
    """An empty array that a CPU device can adopt as it is, which needs an alignment of 64 bytes."""
    shape, kind = [len(each) for each in ranges], np.dtype(dtype)
    buffer = np.empty((size := math.prod(shape) * kind.itemsize) + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:size].view(kind).reshape(shape)
