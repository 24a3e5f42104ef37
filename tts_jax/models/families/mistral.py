"""Mistral: a Llama whose layers may have a sliding window."""

from typing import ClassVar

from tts_jax.models.config import Family
from tts_jax.models.windows import FULL, SLIDING, WindowKeys


class Mistral(Family):
    architecture = "Mistral"
    defaults: ClassVar = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    fixed: ClassVar = {**Family.fixed, "use_sliding_window": True}
    layer_types = (FULL, SLIDING)

    def window(self, keys: WindowKeys, layer: int) -> int | None:
        return keys.window(layer, by_default=True)
