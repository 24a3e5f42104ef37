"""Checkpoints whose weights are made up or cut down, for benchmarks."""

import json
import random
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import tokenizers
from jax.sharding import Mesh
from jax.typing import DTypeLike

from tts_jax.api import Engine
from tts_jax.drafters.kinds import recognise
from tts_jax.errors import InputError
from tts_jax.jobs.prompts import Record
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.loading.export import as_published, write_checkpoint
from tts_jax.models import sharding
from tts_jax.models.language_model import LanguageModel
from tts_jax.models.network import Tensors, quantise
from tts_jax.options import EngineOptions, MeshShape
from tts_jax.system.progress import Progress


class _StandIn(Checkpoint):
    """Its tensors are not those of its files."""

    def shapes_to_load(self, dtype: DTypeLike, int8: bool) -> None:
        return None


class Random(_StandIn):
    """It needs no file of weights."""

    def has_mtp(self, fetches: bool) -> bool:
        return super().has_mtp(fetches=False)

    def _read(self, dtype: DTypeLike, progress: Progress, mesh: Mesh | None, int8: bool) -> Tensors:
        tensors = self.model.random_tensors(jax.random.key(0), dtype)
        tensors = quantise(tensors) if int8 else tensors
        return jax.device_put(tensors, mesh and sharding.shardings(mesh, tensors, self.model.config))


class Pruned(_StandIn):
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
        return self.model.cut_from(self._whole.model, whole, self._kept)


HANDICAPS: dict[str, type[Checkpoint]] = {"random": Random, "pruned": Pruned}


def random_engine(folder: Path, configs: Mapping[str, Mapping[str, Any]], **options: Any) -> Engine:
    """On one device, in bfloat16. `configs` are those of the "model" and of any "drafter"."""
    names = {role: describe(folder / role, config) for role, config in configs.items()}
    chosen = EngineOptions.model_validate({"mesh": MeshShape(), "dtype": "bfloat16", **names, **options})
    return Engine(chosen, opened={name: Random(name) for name in names.values()})


def write_random(folder: Path, config: Mapping[str, Any]) -> str:
    """Writes a whole checkpoint, and returns its name."""
    model = recognise(config)
    tensors = model.random_tensors(jax.random.key(0), config.get("dtype", "bfloat16"))
    write_checkpoint(folder, config, as_published(model, tensors))
    return describe(folder, config)


def prompts(lengths: Sequence[int]) -> list[Record]:
    """Of so many tokens each, for these checkpoints."""
    return [Record("".join(random.Random(n).choices(string.ascii_letters, k=n))) for n in lengths]


def describe(folder: Path, config: Mapping[str, Any]) -> str:
    """Writes a config, and a tokenizer with one token for each byte. Returns the checkpoint's name."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "chat_template.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.save(str(folder / "tokenizer.json"))
    return str(folder)
