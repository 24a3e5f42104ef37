"""A checkpoint's weights: which files hold them, and whether they suit its model."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from tts_jax.errors import CheckpointError, naming
from tts_jax.loading.files import FLOAT_TYPES, OnDisk, tensors_in
from tts_jax.loading.hub import about_gguf
from tts_jax.loading.reading import read_tensors
from tts_jax.loading.scales import divisible, with_scales
from tts_jax.loading.source import Source
from tts_jax.models import layout
from tts_jax.models.network import HEAD, TABLE, Network, Tensors
from tts_jax.system.progress import Advance

_PIECE = 2**21
_WHOLE_FILES = ("model.safetensors", "pytorch_model.bin")


class TensorFiles:
    """A checkpoint's weights: downloaded and checked against its model, but not yet read.

    Attributes:
        model: The given one, but untied if the files hold a head that differs from the embedding.
    """

    def __init__(self, source: Source, model: Network[Any], may_untie: bool = True) -> None:
        self._name = source.name
        self._stored = {
            name: x for file in _fetch_main_files(source) for name, x in tensors_in(source, file).items()
        }
        source.fetch(model.extra_files)
        extras = {name: x for file in model.extra_files for name, x in tensors_in(source, file).items()}
        own = {name: x for stored, x in (self._stored | extras).items() if (name := model.own_name(stored))}
        # As in transformers, a tied model may store either of the two, and is untied if they differ.
        head = self._stored.get(HEAD) or self._stored.get(model.config.family.text_prefix + HEAD)
        if model.ties_head and head:
            table = own.setdefault(TABLE, head)
            if may_untie and table is not head and not _equal(head, table):
                model, own[HEAD] = model.untied, head
        self.model = model
        with naming(source.name):
            scaled = with_scales(own, model.config.quantisation)
            self._tensors = layout.arranged(model.config, scaled, OnDisk.cut, OnDisk.stack)
            model.check(self._tensors, model.unpacked_shapes)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, dtype: DTypeLike, advance: Advance, mesh: jax.sharding.Mesh | None, int8: bool) -> Tensors:
        tensors = {name: divisible(x, mesh) for name, x in self._tensors.items()}
        with naming(self._name):
            tensors = self.model.packing.pack(tensors, OnDisk.fuse, OnDisk.stack)
        return read_tensors(tensors, self.model.config, dtype, advance, mesh, int8)

    def as_stored(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each of the network's tensors in the main files, used or not, with its name and dtype there."""
        prefix = self.model.stored_prefix
        return ((name, x.read()) for name, x in self._stored.items() if name.startswith(prefix))

    def fingerprint(self) -> str:
        """Tells these weights from others of the same shapes, wherever and however they are kept."""

        def of_tensor(name: str) -> bytes:
            digest = hashlib.sha256()
            for part in jax.tree.leaves(self._tensors[name]):
                for _, piece in part.pieces(part.ranges(), _PIECE):
                    digest.update(part.read(piece, "<f4"))
            return name.encode() + digest.digest()

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return hashlib.sha256(b"".join(threads.map(of_tensor, sorted(self._tensors)))).hexdigest()

    def first_rows_fingerprint(self) -> str:
        """The fingerprint that adapters of version 1 hold."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._tensors.items()):
            values = jax.tree.leaves(tensor)[0]
            digest.update(name.encode() + values.read(values.ranges((slice(1),)), "<f4").tobytes())
        return digest.hexdigest()


def stored_names(source: Source, fetches: bool) -> set[str] | None:
    """From the index, or else from the one file of weights. None if that is not at hand."""
    for whole in _WHOLE_FILES:
        if files := _index(source, whole):
            return set(files)
        source.fetch([whole] if fetches and not files_at_hand(source) else [])
        if source.has(whole):
            return set(tensors_in(source, whole))
    return None


def files_at_hand(source: Source) -> list[str]:
    """The main files of weights, or none if they would have to be downloaded."""
    forms = (_files_of(source, whole) for whole in _WHOLE_FILES)
    return next((files for files in forms if all(map(source.has, files))), [])


def _index(source: Source, whole: str) -> dict[str, str]:
    if source.has(whole) or not source.has(index := f"{whole}.index.json"):
        return {}
    files = source.read_json(index).get("weight_map", {})
    if not (isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
        raise CheckpointError(f"the weight_map in {index} of {source.name} does not name files")
    return files


def _files_of(source: Source, whole: str) -> list[str]:
    return sorted(set(_index(source, whole).values())) or [whole]


def _fetch_main_files(source: Source) -> list[str]:
    if files := files_at_hand(source):
        return files
    for whole in _WHOLE_FILES:
        source.fetch(files := _files_of(source, whole))
        if files != [whole] or source.has(whole):
            return files
    raise CheckpointError(
        f"{source.name} has no model.safetensors, and no pytorch_model.bin{about_gguf(source.listing)}"
    )


def _equal(first: OnDisk, second: OnDisk) -> bool:
    """Compares every value: a fine-tune that adds tokens may change only the last rows."""
    if first.shape != second.shape or not {first.kind, second.kind} <= {*FLOAT_TYPES}:
        return False
    dtype = None if first.kind == second.kind else np.float64

    def equal(piece: Sequence[range]) -> bool:
        one, other = first.read(piece, dtype), second.read(piece, dtype)
        # NumPy compares integers many times faster than bfloat16.
        return np.array_equal(one.view(f"u{one.itemsize}"), other.view(f"u{other.itemsize}"))

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return all(threads.map(equal, (piece for _, piece in first.pieces(first.ranges(), _PIECE))))
