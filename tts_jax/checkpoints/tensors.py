"""Reads a checkpoint's weights, one tensor at a time."""

import hashlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from tts_jax.checkpoints.files import open_tensors
from tts_jax.checkpoints.source import Source
from tts_jax.errors import CheckpointError, naming
from tts_jax.models.network import INTEGER_TENSORS, Network, Tensors
from tts_jax.progress import Advance

_FLOAT_TYPES = ("F32", "F16", "BF16")


class TensorFiles:
    """A checkpoint's weights: downloaded and checked against its model, but not yet read."""

    def __init__(self, source: Source, model: Network[Any]) -> None:
        self._source, self._model = source, model
        self._main_files = _fetch_main_files(source)
        source.fetch(model.extra_files)

        self._file_of: dict[str, str] = {}
        self._stored_as: dict[str, str] = {}
        shapes = {}
        for file in (*self._main_files, *model.extra_files):
            with open_tensors(source, file) as reader:
                for stored, (kind, shape) in reader.headers().items():
                    self._file_of[stored] = file
                    if name := model.own_name(stored):
                        self._stored_as[name], shapes[name] = stored, shape
                    if name in model.shapes.keys() - INTEGER_TENSORS and kind not in _FLOAT_TYPES:
                        raise CheckpointError(
                            f"{source.name}: {name} is quantised as {kind}, which is not supported"
                        )
        with naming(source.name):
            model.check(shapes)
            self._check_tied_head()

    def read(self, dtype: DTypeLike, advance: Advance) -> Tensors:
        """The host holds two tensors at a time: one being read, and one on its way to the device."""
        total = sum(math.prod(self._model.shapes[name]) for name in self._stored_as)

        def read_one(name: str) -> jax.Array:
            tensor = self._read(self._stored_as[name])
            advance(tensor.size / total)
            tensor = tensor.astype(np.int32 if name in INTEGER_TENSORS else dtype, copy=False)
            return jax.device_put(tensor).block_until_ready()

        with ThreadPoolExecutor(2) as pool:
            return dict(zip(self._stored_as, pool.map(read_one, self._stored_as), strict=True))

    def as_stored(self) -> Iterator[tuple[str, np.ndarray]]:
        """Every tensor of the main files, used or not, with the name and dtype that it has there."""
        return ((name, self._read(name)) for name, file in self._file_of.items() if file in self._main_files)

    def fingerprint(self) -> str:
        """Tells these weights from others of the same shapes, wherever and however they are kept."""
        digest = hashlib.sha256()
        for name, stored in sorted(self._stored_as.items()):
            digest.update(name.encode() + self._first_row(stored).tobytes())
        return digest.hexdigest()

    def _check_tied_head(self) -> None:
        head, table = "lm_head.weight", "model.embed_tokens.weight"
        stored_twice = head in self._file_of and head not in self._model.shapes
        if stored_twice and not np.array_equal(self._first_row(head), self._first_row(table)):
            raise CheckpointError(f"tie_word_embeddings is set, but {head} differs from {table}")

    def _first_row(self, stored: str) -> np.ndarray:
        return self._read(stored, rows=1).astype("<f4")

    def _read(self, stored: str, rows: int | None = None) -> np.ndarray:
        with open_tensors(self._source, self._file_of[stored]) as reader:
            return reader.read(stored, rows)


def _fetch_main_files(source: Source) -> list[str]:
    for whole in ("model.safetensors", "pytorch_model.bin"):
        files = [whole]
        if source.has(index := f"{whole}.index.json") and not source.has(whole):
            files = sorted(set(source.read_json(index).get("weight_map", {}).values()))
        source.fetch(files)
        if source.has(whole) or source.has(index):
            return files
    raise CheckpointError(f"{source.name} has no model.safetensors, and no pytorch_model.bin")
