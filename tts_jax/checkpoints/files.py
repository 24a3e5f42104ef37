"""The tensors in one file of safetensors or of PyTorch, each of which can be read in part."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from tts_jax.checkpoints.source import Source
from tts_jax.errors import CheckpointError

Index = tuple[slice, ...]

_DTYPES = {
    **{"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16, "F8_E4M3": jnp.float8_e4m3fn},
    **{"I64": np.int64, "I32": np.int32, "BOOL": np.bool_, "F64": np.float64, "U8": np.uint8},
}


@dataclasses.dataclass(frozen=True)
class OnDisk:
    """A tensor that has not been read. `kind` is its type, as safetensors spells it."""

    shape: tuple[int, ...]
    kind: str
    read_ranges: Callable[[Sequence[range]], np.ndarray]

    def read(self, index: Index = ()) -> np.ndarray:
        """May be a view of the mapped file, whose pages leave memory with it."""
        index += (slice(None),) * (len(self.shape) - len(index))
        return self.read_ranges([range(size)[part] for size, part in zip(self.shape, index, strict=True)])

    def cut(self, start_index: int, limit_index: int, axis: int) -> "OnDisk":
        def read(ranges: Sequence[range]) -> np.ndarray:
            shifted = range(ranges[axis].start + start_index, ranges[axis].stop + start_index)
            return self.read_ranges([*ranges[:axis], shifted, *ranges[axis + 1 :]])

        return OnDisk(
            (*self.shape[:axis], limit_index - start_index, *self.shape[axis + 1 :]), self.kind, read
        )

    def spread(self, shape: tuple[int, ...], repeats: Sequence[int]) -> "OnDisk":
        """Each entry repeated along each axis, and then cut to `shape`."""

        def read(ranges: Sequence[range]) -> np.ndarray:
            return self.read()[
                np.ix_(*(np.array(each) // n for each, n in zip(ranges, repeats, strict=True)))
            ]

        return OnDisk(shape, self.kind, read)

    @staticmethod
    def stack(parts: list["OnDisk"]) -> "OnDisk":
        def read(ranges: Sequence[range]) -> np.ndarray:
            return np.stack([np.array(parts[place].read_ranges(ranges[1:])) for place in ranges[0]])

        return OnDisk((len(parts), *parts[0].shape), parts[0].kind, read)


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

    def read(entry: dict[str, Any], ranges: Sequence[range]) -> np.ndarray:
        offset, shape = start + entry["data_offsets"][0], tuple(entry["shape"])
        return np.asarray(np.memmap(path, _DTYPES[entry["dtype"]], "r", offset, shape)[_slices(ranges)])

    header.pop("__metadata__", None)
    return {
        name: OnDisk(tuple(x["shape"]), x["dtype"], functools.partial(read, x)) for name, x in header.items()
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

    def read(name: str, ranges: Sequence[range]) -> np.ndarray:
        # Mapped anew each time, so that the pages of earlier tensors do not pile up in memory.
        tensor = load()[name].detach()[_slices(ranges)]
        return (
            tensor.view(torch.int16).numpy().view(jnp.bfloat16)
            if tensor.dtype == torch.bfloat16
            else tensor.numpy()
        )

    kinds = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
    return {
        name: OnDisk(tuple(x.shape), kinds.get(x.dtype, str(x.dtype)), functools.partial(read, name))
        for name, x in tensors.items()
    }


def _slices(ranges: Sequence[range]) -> Index:
    return tuple(slice(each.start, each.stop) for each in ranges)
