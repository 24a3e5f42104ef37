"""Writes a target's tensors as a checkpoint."""

import os
from pathlib import Path

from tts_jax.errors import InputError
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.loading.export import as_published, write_checkpoint
from tts_jax.loading.in_memory import InMemory
from tts_jax.models.config_file import text_part
from tts_jax.models.network import Tensors


def save_model(folder: str | Path, tensors: Tensors, *, like: str | Path) -> None:
    """Writes a new folder that `load` and transformers read.

    Args:
        folder: It must not exist.
        tensors: Unquantised, and written in their own dtype.
        like: The Hub id or folder of the model that they are for. Its config and tokenizer are copied.
    """
    folder = Path(folder).expanduser()
    if os.path.lexists(folder):
        raise InputError(f"{folder} exists already; remove it or choose another name")
    original = Checkpoint(str(like))
    trained = InMemory.after(original, original.language_model, tensors)
    if quantised := [name for name, x in tensors.items() if isinstance(x, tuple)]:
        raise InputError(f"{min(quantised)} is quantised; save the unquantised tensors")
    if original.has_tokenizer:
        original.tokenizer_file()

    # The tensors hold no vision tower and no MTP head, and none of the checkpoint's code is copied.
    model, absent = trained.model, ("auto_map", "torch_dtype", "mtp_num_hidden_layers")
    config = {key: x for key, x in text_part(original.config).items() if key not in absent} | {
        "architectures": [f"{model.config.family.architecture}ForCausalLM"],
        "tie_word_embeddings": model.ties_head,
        "dtype": trained.stored_dtype,
    }
    write_checkpoint(folder, config, as_published(model, tensors), original.source.text_files())
