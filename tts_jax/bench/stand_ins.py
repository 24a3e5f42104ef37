"""Checkpoints whose weights are made up or cut down, for benchmarks."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import tokenizers
from jax.sharding import Mesh
from jax.typing import DTypeLike

from tts_jax.checkpoints.checkpoint import Checkpoint
from tts_jax.errors import InputError
from tts_jax.models import layout, sharding
from tts_jax.models.language_model import LanguageModel
from tts_jax.models.network import Tensors, quantise
from tts_jax.progress import Progress


class Random(Checkpoint):
    """It needs no file of weights."""

    def _read(self, dtype: DTypeLike, progress: Progress, mesh: Mesh | None, int8: bool) -> Tensors:
        tensors = self.model.random_tensors(jax.random.key(0), dtype)
        tensors = quantise(tensors) if int8 else tensors
        return jax.device_put(tensors, mesh and sharding.shardings(mesh, tensors, self.model.config))


class Pruned(Checkpoint):
    """A mismatched drafter: a language model without the middle third of its layers."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._whole, config = Checkpoint(name), self.model.config
        if not isinstance(self.model, LanguageModel) or config.recurrent_layers or config.experts:
            raise InputError(f"{name} is not a dense language model, so it cannot be pruned")
        layers = config.num_hidden_layers
        self._kept = [layer for layer in range(layers) if 3 * layer // layers != 1]
        self.model = LanguageModel(config.model_copy(update={"num_hidden_layers": len(self._kept)}))

    def _read(self, dtype: DTypeLike, progress: Progress, mesh: Mesh | None, int8: bool) -> Tensors:
        whole = self._whole.tensors(dtype, progress, mesh, int8=int8)
        return {name: whole[layout.renumbered(name, self._kept)] for name in self.model.shapes}


HANDICAPS: dict[str, type[Checkpoint]] = {"random": Random, "pruned": Pruned}


def describe(folder: Path, config: Mapping[str, Any]) -> str:
    """Writes a config, and a tokenizer with one token for each byte. Returns the checkpoint's name."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.save(str(folder / "tokenizer.json"))
    return str(folder)
