"""The tensors in one file of safetensors or of PyTorch, each of which can be read in part."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import DTypeLike

from tts_jax.errors import CheckpointError
from tts_jax.loading.source import Source

Index = tuple[slice, ...]

FP8, BYTES = "F8_E4M3", "U8"
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")

_DTYPES: dict[str, Any] = {
    **{"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16, FP8: jnp.float8_e4m3fn},
    **{"I64": np.int64, "I32": np.int32, "BOOL": np.bool_, "F64": np.float64, BYTES: np.uint8},
}


@dataclasses.dataclass(frozen=True)
class OnDisk:
    """A tensor that has not been read, and may be put together from several that are stored.

    Attributes:
        kind: Its type, as safetensors spells it.
        fill: Copies some ranges into an array, in which the axis of rows may be split in two.
        row_step: Ranges of rows must start and stop at multiples of this.
    """

    shape: tuple[int, ...]
    kind: str
    fill: Callable[[np.ndarray, Sequence[range]], None]
    row_step: int = 1

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(_DTYPES[self.kind])

    def ranges(self, index: Index = ()) -> tuple[range, ...]:
        return _within([range(size) for size in self.shape], index)

    def read(self, ranges: Sequence[range] | None = None, dtype: DTypeLike | None = None) -> np.ndarray:
        ranges = ranges or self.ranges()
        values = np.empty([len(each) for each in ranges], dtype or self.dtype)
        self.fill(values, ranges)
        return values

    def pieces(self, ranges: Sequence[range], size: int) -> Iterator[tuple[Index, tuple[range, ...]]]:
        """Cuts `ranges` into whole rows of about `size` values. Gives each piece its index and ranges."""
        shape, rows = [len(each) for each in ranges], max(len(ranges) - 2, 0)
        axis = next((axis for axis in range(rows) if math.prod(shape[axis + 1 :]) <= size), rows)
        unit = self.row_step if axis == rows else 1
        step = unit * max(size // math.prod(shape[axis + 1 :]) // unit, 1)
        for outer in np.ndindex(*shape[:axis]):
            for start in range(0, shape[axis], step):
                index = (*(slice(place, place + 1) for place in outer), slice(start, start + step))
                yield index, _within(ranges, index)

    def cut(self, widths: Sequence[int], place: int, axis: int) -> "OnDisk":
        """As `packing.cut`."""
        axis, start, width, step = axis % len(self.shape), sum(widths[:place]), widths[place], sum(widths)

        def fill(values: np.ndarray, ranges: Sequence[range]) -> None:
            groups, within = np.divmod(np.array(ranges[axis]), width)
            rows = groups * step + start + within
            spanned = _replaced(ranges, axis, range(rows[0], rows[-1] + 1))
            if groups[0] == groups[-1]:
                self.fill(values, spanned)
            else:
                _copy(values, self.read(spanned).take(rows - rows[0], axis))

        return OnDisk(_replaced(self.shape, axis, self.shape[axis] // step * width), self.kind, fill)

    @property
    def mT(self) -> "OnDisk":
        def fill(values: np.ndarray, ranges: Sequence[range]) -> None:
            _copy(values, self.read((*ranges[:-2], ranges[-1], ranges[-2])).mT)

        return OnDisk((*self.shape[:-2], self.shape[-1], self.shape[-2]), self.kind, fill)

    def merged(self) -> "OnDisk":
        """With its last two axes as one."""
        *leading, runs, run = self.shape

        def fill(values: np.ndarray, ranges: Sequence[range]) -> None:
            (first, skipped), last = divmod(ranges[-1].start, run), ranges[-1]
            held = self.read((*ranges[:-1], range(first, -(-last.stop // run)), range(run)))
            _copy(values, held.reshape(*held.shape[:-2], -1)[..., skipped : skipped + len(last)])

        return OnDisk((*leading, runs * run), self.kind, fill)

    def looked_up(self, table: np.ndarray) -> "OnDisk":
        """Each of its integers replaced by that entry of a `table` of float32."""
        return OnDisk(self.shape, "F32", lambda values, ranges: _copy(values, table[self.read(ranges)]))

    def spread(self, shape: tuple[int, ...], repeats: Sequence[int]) -> "OnDisk":
        """Each entry repeated along each axis, and then cut to `shape`."""

        def fill(values: np.ndarray, ranges: Sequence[range]) -> None:
            places = [np.array(each) // n for each, n in zip(ranges, repeats, strict=True)]
            held = self.read([range(each[0], each[-1] + 1) for each in places])
            _copy(values, held[np.ix_(*(each - each[0] for each in places))])

        return OnDisk(shape, self.kind, fill)

    @staticmethod
    def stack(parts: Sequence["OnDisk"]) -> "OnDisk":
        def fill(values: np.ndarray, ranges: Sequence[range]) -> None:
            for each, place in zip(values, ranges[0], strict=True):
                parts[place].fill(each, ranges[1:])

        return OnDisk((len(parts), *parts[0].shape), parts[0].kind, fill, parts[0].row_step)

    @staticmethod
    def fuse(parts: Sequence["OnDisk"], widths: Sequence[int], axis: int) -> "OnDisk":
        """As `packing.fuse`, with each part copied straight to its place."""
        shape, step = parts[0].shape, sum(widths)
        axis %= len(shape)

        def fill(values: np.ndarray, ranges: Sequence[range]) -> None:
            first, end = ranges[axis].start // step, ranges[axis].stop // step
            groups = values.reshape(*values.shape[:axis], end - first, step, *values.shape[axis + 1 :])
            places = np.split(groups, np.cumsum(widths[:-1]), axis + 1)
            for part, place, width in zip(parts, places, widths, strict=True):
                part.fill(place, _replaced(ranges, axis, range(first * width, end * width)))

        return OnDisk(_replaced(shape, axis, sum(x.shape[axis] for x in parts)), parts[0].kind, fill, step)


def tensors_in(source: Source, file: str) -> dict[str, OnDisk]:
    return (_pickled if file.endswith(".bin") else _safetensors)(source, file)


def _safetensors(source: Source, file: str) -> dict[str, OnDisk]:
    """The library checks the file. It cannot give FP8 to NumPy, so the bytes are mapped here."""
    path = source.path(file)
    try:
        with safetensors.safe_open(path, framework="numpy"), path.open("rb") as opened:
            header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
            start = opened.tell()
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{file} of {source.name} is damaged or cut off ({error}); fetch it again"
        ) from None

    def fill(entry: dict[str, Any], values: np.ndarray, ranges: Sequence[range]) -> None:
        # Mapped anew each time, so that pages which have been copied leave this process's memory.
        offset, shape = start + entry["data_offsets"][0], tuple(entry["shape"])
        _copy(values, np.memmap(path, _DTYPES[entry["dtype"]], "r", offset, shape)[_slices(ranges)])

    header.pop("__metadata__", None)
    return {
        name: OnDisk(tuple(x["shape"]), x["dtype"], functools.partial(fill, x)) for name, x in header.items()
    }


def _pickled(source: Source, file: str) -> dict[str, OnDisk]:
    described = f"{file} of {source.name}"
    try:
        import torch
    except ImportError:
        raise CheckpointError(f"{described} needs PyTorch to be read; install tts-jax[torch]") from None
    load = functools.partial(torch.load, source.path(file), map_location="cpu", weights_only=True, mmap=True)
    try:
        tensors = load()
    except Exception as error:  # Unpickling fails in many ways.
        raise CheckpointError(
            f"{described} is damaged, or holds more than tensors ({type(error).__name__})"
        ) from error
    if not (isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))):
        raise CheckpointError(f"{described} is not a dictionary of tensors")

    def fill(name: str, values: np.ndarray, ranges: Sequence[range]) -> None:
        # Mapped anew each time, so that the pages of earlier tensors do not pile up in memory.
        tensor = load()[name].detach()[_slices(ranges)]
        is_bfloat16 = tensor.dtype == torch.bfloat16
        _copy(values, tensor.view(torch.int16).numpy().view(jnp.bfloat16) if is_bfloat16 else tensor.numpy())

    kinds = {f"torch.{np.dtype(dtype).name}": kind for kind, dtype in _DTYPES.items()}
    return {
        name: OnDisk(tuple(x.shape), kinds.get(str(x.dtype), str(x.dtype)), functools.partial(fill, name))
        for name, x in tensors.items()
    }


def _copy(values: np.ndarray, source: np.ndarray) -> None:
    source = source.reshape(values.shape)
    if source.dtype == values.dtype:
        # NumPy copies its own types fastest, and without the GIL.
        values, source = (x.view(f"u{x.itemsize}") for x in (values, source))
    np.copyto(values, source, casting="unsafe")


def _within(ranges: Sequence[range], index: Index) -> tuple[range, ...]:
    return (*(each[part] for each, part in zip(ranges, index, strict=False)), *ranges[len(index) :])


def _replaced(items: Sequence[Any], place: int, new: Any) -> tuple[Any, ...]:
    return (*items[:place], new, *items[place + 1 :])


def _slices(ranges: Sequence[range]) -> Index:
    return tuple(slice(each.start, each.stop) for each in ranges)
