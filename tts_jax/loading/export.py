"""Writes a drafter in the layout in which its kind is published."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from tts_jax.errors import CheckpointError, InputError
from tts_jax.loading.adapters import SavedAdapter
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.loading.source import Source
from tts_jax.models import layout
from tts_jax.models.network import HEAD, TABLE, Network, Tensors

_log = logging.getLogger(__name__)


def export(drafter: str | Path, adapter: str | Path, output: str | Path) -> None:
    """Merges an adapter into its drafter, and writes the result to a new folder.

    Every tensor keeps the name and the dtype that it has in the drafter's own files.
    """
    output = Path(output).expanduser()
    if os.path.lexists(output):
        raise InputError(f"{output} exists already; remove it or choose another name")
    checkpoint = Checkpoint(str(drafter)).as_drafter
    if form := checkpoint.model.config.quantisation:
        raise CheckpointError(
            f"{checkpoint.role} is in {form.format}, into which an adapter cannot be merged"
        )
    saved = SavedAdapter.open(Path(adapter).expanduser(), None, checkpoint)
    checkpoint = saved.drafter
    model, source, config = checkpoint.files.model, checkpoint.source, dict(checkpoint.config)
    if checkpoint.has_tokenizer:
        checkpoint.tokenizer_file()
    if (code := _code_of(source)) is None:
        config.pop("auto_map", None)
    if model != checkpoint.model:
        # vLLM would skip the head of a model whose config ties it.
        config["tie_word_embeddings"] = False

    stored = dict(checkpoint.files.as_stored())
    if model.ties_head and HEAD in stored:
        # A second copy of the table would be left untrained, and then be read as the head.
        stored.setdefault(TABLE, stored.pop(HEAD))
    own, packing = checkpoint.tensors(np.float32), model.packing
    merged = saved.manifest.trains.merge(saved.parameters(own), own, packing)
    fused = any(key.endswith("gate_up_proj") for key in stored)
    merged = layout.published(model.config, packing.unpack(jax.device_get(dict(merged))), fused)
    for key, tensor in stored.items():
        if (name := model.own_name(key)) and name in merged:
            stored[key] = merged[name].astype(tensor.dtype)
    write_checkpoint(
        output, config, stored, [*source.text_files(), *map(source.path, model.extra_files), *(code or ())]
    )


def _code_of(source: Source) -> list[Path] | None:
    """Other engines may run the code that a config's `auto_map` names. It is only copied here."""
    files = [file for file in sorted(source.listing) if file.endswith(".py") and "/" not in file]
    try:
        source.fetch(files)
    except CheckpointError:
        _log.warning(
            "The code of %s (%s) cannot be downloaded now, so it is left out, as is auto_map in the config",
            source.name,
            ", ".join(files),
        )
        return None
    return [*map(source.path, files)]


def as_published(model: Network[Any], tensors: Tensors) -> dict[str, np.ndarray]:
    unpacked = model.packing.unpack(jax.device_get(dict(tensors)))
    stored = layout.published(model.config, unpacked, fused=model.config.family.fused_experts)
    # With the whole vocabulary there are no maps, and vLLM would refuse them.
    if "d2t" in stored:
        offsets = stored["d2t"].astype(np.int64)
        kept = np.isin(np.arange(model.config.vocab_size), offsets + np.arange(len(offsets)))
        stored |= {"d2t": offsets, "t2d": kept}
    return stored


def write_checkpoint(
    folder: Path, config: Mapping[str, Any], tensors: Mapping[str, np.ndarray], copies: Iterable[Path] = ()
) -> None:
    """The folder appears whole or not at all."""
    try:
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
            (partial := Path(scratch) / "partial").mkdir()
            (partial / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
            # The library writes an array's memory as it lies, whatever its strides.
            contiguous = {name: np.asarray(x, order="C") for name, x in tensors.items()}
            safetensors.numpy.save_file(contiguous, partial / "model.safetensors", metadata={"format": "pt"})
            # The library leaves its file readable by its owner alone, whatever the umask.
            shutil.copymode(partial / "config.json", partial / "model.safetensors")
            for path in copies:
                shutil.copyfile(path, partial / path.name)
            partial.rename(folder)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot write {folder}: {error}") from error
