"""Llama, and the models that are published as one, such as Vicuna and SmolLM2."""

from typing import ClassVar

from tts_jax.models.config import Family


class Llama(Family):
    architecture = "Llama"
    # It has no switch for a window, so one that its config names is meant.
    defaults: ClassVar = {"max_position_embeddings": 2048, "use_sliding_window": True}
