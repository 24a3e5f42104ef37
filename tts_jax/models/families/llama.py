"""Llama, and the models that are published as one, such as Vicuna and SmolLM2."""

from typing import ClassVar

from tts_jax.errors import CheckpointError
from tts_jax.models.config import Family
from tts_jax.models.windows import WindowKeys


class Llama(Family):
    architecture = "Llama"
    defaults: ClassVar = {"max_position_embeddings": 2048}

    def window(self, keys: WindowKeys, layer: int) -> None:
        """A window that its config names is meant, although transformers' Llama has none."""
        if keys.window(layer, by_default=True):
            raise CheckpointError(f"a sliding window ({keys.sliding_window}) is not supported for llama")
