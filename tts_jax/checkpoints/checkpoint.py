"""A model as published: its structure, its generation defaults and its weights."""

import functools
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from tts_jax.checkpoints.source import Source
from tts_jax.checkpoints.tensors import TensorFiles
from tts_jax.drafters.neural import NeuralDrafter
from tts_jax.drafters.pairing import drafter_for
from tts_jax.errors import CheckpointError, naming, validated
from tts_jax.models.language_model import LanguageModel
from tts_jax.models.network import Tensors, quantise
from tts_jax.models.recognition import recognise
from tts_jax.options import SamplingOptions
from tts_jax.progress import Progress, silent


class Checkpoint:
    """Opening one reads its configs alone. Weights are fetched when they are first asked for."""

    def __init__(self, name: str) -> None:
        self.source = source = Source.find(name)
        self.name = source.name
        self._config = source.read_json("config.json")
        has_defaults = source.has("generation_config.json")
        self._generation = source.read_json("generation_config.json") if has_defaults else {}
        self._tensors: dict[tuple[jnp.dtype, bool], Tensors] = {}
        with naming(self.name):
            self.model = recognise(self._config)
            self.sampling = _sampling_defaults(self._generation)

    @property
    def language_model(self) -> LanguageModel:
        if not isinstance(self.model, LanguageModel):
            raise CheckpointError(
                f"{self.name} is a drafter; give it as the drafter, with its target as the model"
            )
        return self.model

    @property
    def stored_dtype(self) -> str | None:
        return self._config.get("dtype") or self._config.get("torch_dtype")

    @property
    def end_tokens(self) -> set[int]:
        named = [config.get("eos_token_id") for config in (self._config, self._generation)]
        listed = (ids if isinstance(ids, list) else [ids] for ids in named)
        return {token for ids in listed for token in ids if isinstance(token, int)}

    @functools.cached_property
    def files(self) -> TensorFiles:
        return TensorFiles(self.source, self.model)

    def tensors(self, dtype: DTypeLike, progress: Progress = silent, *, int8: bool = False) -> Tensors:
        """The weights on the default device. Each form of them is read once, and then shared."""
        form = (jnp.dtype(dtype), int8)
        if form not in self._tensors:
            files = self.files
            with progress(f"Loading {self.name}") as advance:
                tensors = files.read(dtype, advance)
                self._tensors[form] = quantise(tensors) if int8 else tensors
        return self._tensors[form]


def load_model(name: str, dtype: DTypeLike = jnp.bfloat16) -> tuple[LanguageModel, Tensors]:
    """A model and its tensors for the pure functions, from a Hub id or a folder."""
    checkpoint = Checkpoint(str(name))
    return checkpoint.language_model, checkpoint.tensors(dtype)


def load_drafter(
    name: str, target: LanguageModel, dtype: DTypeLike = jnp.bfloat16, *, window: int | None = None
) -> tuple[NeuralDrafter, Tensors]:
    """A drafter of any kind and its tensors, for the pure functions."""
    checkpoint = Checkpoint(str(name))
    with naming(checkpoint.name):
        drafter = drafter_for(target, checkpoint.model, window=window)
    return drafter, checkpoint.tensors(dtype)


def _sampling_defaults(generation: dict[str, Any]) -> SamplingOptions:
    given = {name: generation.get(name) for name in SamplingOptions.model_fields}
    if generation.get("do_sample") is False:
        given["temperature"] = 0
    if given["top_k"] == -1:  # vLLM's way of writing "off".
        given["top_k"] = 0
    return validated(SamplingOptions, given, CheckpointError)
