"""One file of tensors, in the format of safetensors or of PyTorch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from tts_jax.checkpoints.source import Source
from tts_jax.errors import CheckpointError

Headers = dict[str, tuple[str, tuple[int, ...]]]
"""Each tensor's type, as safetensors spells it, and its shape."""


class _Safetensors:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def headers(self) -> Headers:
        slices = {name: self._handle.get_slice(name) for name in self._handle.keys()}  # noqa: SIM118
        return {name: (each.get_dtype(), tuple(each.get_shape())) for name, each in slices.items()}

    def read(self, name: str, rows: int | None) -> np.ndarray:
        return self._handle.get_slice(name)[:rows] if rows else self._handle.get_tensor(name)


class _Pickled:
    def __init__(self, path: Path, described: str) -> None:
        try:
            import torch
        except ImportError:
            raise CheckpointError(f"{described} needs PyTorch to be read; install tts-jax[torch]") from None
        try:
            self._tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception as error:  # Unpickling fails in many ways.
            raise CheckpointError(
                f"{described} is damaged, or holds more than tensors ({type(error).__name__})"
            ) from error
        if not (isinstance(self._tensors, dict) and all(map(torch.is_tensor, self._tensors.values()))):
            raise CheckpointError(f"{described} is not a dictionary of tensors")
        self._kinds = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
        self._bits = torch.int16

    def headers(self) -> Headers:
        return {n: (self._kinds.get(x.dtype, str(x.dtype)), tuple(x.shape)) for n, x in self._tensors.items()}

    def read(self, name: str, rows: int | None) -> np.ndarray:
        tensor = self._tensors[name].detach()[:rows].contiguous()
        if self._kinds.get(tensor.dtype) == "BF16":
            return tensor.view(self._bits).numpy().view(jnp.bfloat16).copy()
        return tensor.numpy().copy()


@contextlib.contextmanager
def open_tensors(source: Source, file: str) -> Iterator[_Safetensors | _Pickled]:
    """A file is mapped only while it is read, so that its pages do not pile up in memory."""
    if file.endswith(".bin"):
        yield _Pickled(source.path(file), f"{file} of {source.name}")
        return
    try:
        with safetensors.safe_open(source.path(file), framework="numpy") as handle:
            yield _Safetensors(handle)
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{file} of {source.name} is damaged or cut off ({error}); fetch it again"
        ) from None
