"""Saves and restores what a drafter has learned. On disk, each projection of each layer is apart."""

import dataclasses
import json
from pathlib import Path
from typing import Self

import jax
import numpy as np
import orbax.checkpoint as ocp
import pydantic

from tts_jax.adapt.parameters import FullWeights, LoRA, Parameterisation
from tts_jax.errors import CheckpointError, naming, validated
from tts_jax.loading import memories
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.models.network import Tensors
from tts_jax.models.packing import Packing

FORMAT_VERSION = 2


class Manifest(pydantic.BaseModel, frozen=True):
    """What an adapter is and which models it was made for. `lora` is None for full weights."""

    format_version: int
    lora: LoRA | None
    drafter: str
    drafter_fingerprint: str
    target: str
    target_shape: dict[str, int]

    @classmethod
    def describe(cls, trains: Parameterisation, target: Checkpoint, drafter: Checkpoint) -> Self:
        version = 1 if drafter.is_first_reading else FORMAT_VERSION
        return cls(
            format_version=version,
            lora=trains if isinstance(trains, LoRA) else None,
            drafter=drafter.name,
            drafter_fingerprint=_fingerprint(drafter, version),
            target=target.name,
            target_shape=_shape_of(target),
        )

    @property
    def trains(self) -> Parameterisation:
        return self.lora or FullWeights()


@dataclasses.dataclass(frozen=True)
class SavedAdapter:
    """An adapter on disk whose manifest suits the models in use.

    Attributes:
        drafter: The one that it was opened for, read as it was when the adapter was trained.
    """

    folder: Path
    manifest: Manifest
    drafter: Checkpoint

    @classmethod
    def open(cls, folder: Path, target: Checkpoint | None, drafter: Checkpoint) -> Self:
        with naming(f"the adapter {folder}"):
            manifest = _read_manifest(folder)
            if target and manifest.target_shape != _shape_of(target):
                raise CheckpointError(
                    f"it was made for {manifest.target} ({manifest.target_shape}), "
                    f"not for {target.name} ({_shape_of(target)})"
                )
            drafter = drafter.as_first_read if manifest.format_version == 1 else drafter
            if manifest.drafter_fingerprint != _fingerprint(drafter, manifest.format_version):
                raise CheckpointError(
                    f"it was made for the drafter {manifest.drafter}, and {drafter.name} has other weights"
                )
        return cls(folder, manifest, drafter)

    def parameters(self, drafter_tensors: Tensors) -> Tensors:
        """On the host."""
        packing = self.drafter.model.packing
        fresh = jax.eval_shape(lambda x: self.manifest.trains.fresh(x, packing), drafter_tensors)
        shapes = packing.unpack_shapes({name: x.shape for name, x in fresh.items()})
        expected = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
        try:
            with _checkpointer() as checkpointer:
                return packing.pack(checkpointer.restore(self.folder.resolve(), expected))
        except Exception as error:  # TensorStore's failures have no common type.
            raise CheckpointError(f"the adapter {self.folder} is damaged: {error!s:.200}") from error


def save(folder: Path, parameters: Tensors, manifest: Manifest, packing: Packing) -> None:
    """Writes a new folder, which appears whole or not at all."""
    stored = packing.unpack(parameters)
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(folder.resolve(), stored, custom_metadata=manifest.model_dump(mode="json"))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot save the adapter to {folder}: {error}") from error


def _checkpointer() -> ocp.StandardCheckpointer:
    """One that waits for no other process."""
    alone = jax.process_index()
    options = ocp.options.MultiprocessingOptions(alone, {alone}, barrier_sync_key_prefix=f"process {alone}")
    return ocp.StandardCheckpointer(multiprocessing_options=options)


def _read_manifest(folder: Path) -> Manifest:
    if not folder.is_dir():
        raise CheckpointError("there is no such folder")
    # Orbax would take a file that is cut off for one with no metadata.
    try:
        stored = json.loads((folder / "_CHECKPOINT_METADATA").read_bytes()).get("custom_metadata") or {}
    except FileNotFoundError:
        stored = {}
    except (OSError, ValueError, AttributeError) as error:
        raise CheckpointError(f"its _CHECKPOINT_METADATA is damaged ({error})") from None
    if (folder / memories.FILE).exists():
        raise CheckpointError("it was made for the drafter memory; give --drafter memory")
    if "format_version" not in stored:
        raise CheckpointError("it was not saved by tts-jax")
    if (version := stored["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"it has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade tts-jax"
        )
    return validated(Manifest, stored, CheckpointError)


def _fingerprint(drafter: Checkpoint, version: int) -> str:
    return drafter.files.first_rows_fingerprint() if version == 1 else drafter.files.fingerprint()


def _shape_of(checkpoint: Checkpoint) -> dict[str, int]:
    sizes = {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"}
    return checkpoint.model.config.model_dump(include=sizes)
