"""Qwen3: a Llama that normalises each query and key, with the windows of Qwen2."""

from typing import ClassVar

from tts_jax.models.config import Family
from tts_jax.models.families.qwen2 import Qwen2


class Qwen3(Family):
    architecture = "Qwen3"
    defaults: ClassVar = {**Qwen2.defaults, "head_dim": 128}
    layer_types, window = Qwen2.layer_types, Qwen2.window
    normalises_heads = True
