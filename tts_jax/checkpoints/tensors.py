"""Reads safetensors files, one tensor at a time."""

import contextlib
import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import safetensors
from jax.typing import DTypeLike

from tts_jax.checkpoints.source import Source
from tts_jax.errors import CheckpointError, naming
from tts_jax.models.language_model import LanguageModel, Tensors
from tts_jax.progress import Advance

_INDEX = "model.safetensors.index.json"
_FLOAT_TYPES = ("F32", "F16", "BF16")


class TensorFiles:
    """A checkpoint's weights: downloaded and checked against its model, but not yet read."""

    def __init__(self, source: Source, model: LanguageModel) -> None:
        self._source, self._model = source, model
        files = ["model.safetensors"]
        if source.has(_INDEX) and not source.has(files[0]):
            files = sorted(set(source.read_json(_INDEX).get("weight_map", {}).values()))
        source.fetch(files)

        self._file_of: dict[str, str] = {}
        shapes = {}
        for file in files:
            with self._open(file) as reader:
                for name in reader.keys():  # noqa: SIM118
                    header = reader.get_slice(name)
                    if name in model.shapes and (kind := header.get_dtype()) not in _FLOAT_TYPES:
                        raise CheckpointError(
                            f"{source.name}: {name} is quantised as {kind}, which is not supported"
                        )
                    self._file_of[name], shapes[name] = file, tuple(header.get_shape())
        with naming(source.name):
            model.check(shapes)
            self._check_tied_head()

    def read(self, dtype: DTypeLike, advance: Advance) -> Tensors:
        """The host holds two tensors at a time: one being read, and one on its way to the device."""

        def read_one(name: str) -> jax.Array:
            with self._open(self._file_of[name]) as reader:
                tensor = reader.get_tensor(name).astype(dtype, copy=False)
            advance(tensor.size / self._model.parameter_count)
            return jax.device_put(tensor).block_until_ready()

        with ThreadPoolExecutor(2) as pool:
            return dict(zip(self._model.shapes, pool.map(read_one, self._model.shapes), strict=True))

    def fingerprint(self) -> str:
        """Tells these weights from others of the same shapes, wherever and however they are kept."""
        digest = hashlib.sha256()
        for name in sorted(self._model.shapes):
            digest.update(name.encode() + self._first_row(name).tobytes())
        return digest.hexdigest()

    def _check_tied_head(self) -> None:
        head, table = "lm_head.weight", "model.embed_tokens.weight"
        stored_twice = head in self._file_of and head not in self._model.shapes
        if stored_twice and not np.array_equal(self._first_row(head), self._first_row(table)):
            raise CheckpointError(f"tie_word_embeddings is set, but {head} differs from {table}")

    def _first_row(self, name: str) -> np.ndarray:
        with self._open(self._file_of[name]) as reader:
            return reader.get_slice(name)[:1].astype("<f4")

    @contextlib.contextmanager
    def _open(self, file: str) -> Iterator[Any]:
        """A file is mapped only while it is read, so that its pages do not pile up in memory."""
        try:
            with safetensors.safe_open(self._source.path(file), framework="numpy") as reader:
                yield reader
        except (safetensors.SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{file} of {self._source.name} is damaged or cut off ({error}); fetch it again"
            ) from None
