"""Qwen2 and Qwen2.5, with QwQ and the R1 distills: a Llama with a bias on queries, keys and values."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tts_jax.models.config import Family
from tts_jax.models.windows import FULL, SLIDING, WindowKeys


class Qwen2(Family):
    architecture = "Qwen2"
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    layer_types = (FULL, SLIDING)
    qkv_bias = True

    def derive(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        # Some fine-tunes set it, and mean the biases that every Qwen2 has.
        return super().derive(keys) | {"attention_bias": False}

    def window(self, keys: WindowKeys, layer: int) -> int | None:
        return keys.window(layer, by_default=layer >= keys.max_window_layers)
