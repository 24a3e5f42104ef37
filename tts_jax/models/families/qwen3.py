"""Qwen3: a Llama that normalises each query and key."""

from typing import ClassVar

from tts_jax.models.config import Family


class Qwen3(Family):
    architecture = "Qwen3"
    defaults: ClassVar = {"max_position_embeddings": 32768, "head_dim": 128}
    normalises_heads = True
