"""Saves and restores the tables of the drafter `memory`."""

from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import UInt32

from tts_jax.drafters.tables import CHOICES, ORDERS, SLOTS, Tables
from tts_jax.errors import CheckpointError, naming
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.system.storage import replacing

FILE = "memory.safetensors"
FORMAT_VERSION = "1"

_SHAPE = (1, len(ORDERS), SLOTS, 2 + 2 * CHOICES)


def save(folder: Path, slots: UInt32[np.ndarray, "1 orders SLOTS W"], target: Checkpoint) -> None:
    """Writes the entries that are in use, and that no request wished to keep to itself, to a new folder."""
    entries = Tables.shared(slots).reshape(-1, _SHAPE[-1])
    places = np.flatnonzero(entries[:, 1])
    about = {"format_version": FORMAT_VERSION, "target": target.name, "vocab_size": _vocabulary(target)}
    try:
        folder.mkdir(parents=True)
        with replacing(folder / FILE) as file:
            file.write(safetensors.numpy.save({"places": places, "entries": entries[places]}, about))
    except OSError as error:
        raise CheckpointError(f"cannot save the adapter to {folder}: {error.strerror}") from error


def load(folder: Path, target: Checkpoint) -> UInt32[np.ndarray, "1 orders SLOTS W"]:
    with naming(f"the adapter {folder}"):
        if not (folder / FILE).is_file():
            raise CheckpointError(f"it has no {FILE}; name the drafter that it was made for")
        slots = np.zeros(_SHAPE, np.uint32)
        try:
            with safetensors.safe_open(folder / FILE, "numpy") as file:
                if (about := file.metadata())["format_version"] != FORMAT_VERSION:
                    raise CheckpointError(f"it has format {about['format_version']}; upgrade tts-jax")
                if about["vocab_size"] != _vocabulary(target):
                    raise CheckpointError(f"it was made for {about['target']}, which has another vocabulary")
                slots.reshape(-1, _SHAPE[-1])[file.get_tensor("places")] = file.get_tensor("entries")
        except (OSError, safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"it is damaged: {error!s:.200}") from error
    return slots


def _vocabulary(target: Checkpoint) -> str:
    return str(target.model.config.vocab_size)
