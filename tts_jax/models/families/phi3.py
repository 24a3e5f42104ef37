"""Phi-3, Phi-3.5 and Phi-4: a Llama that is published with its projections joined."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tts_jax.models.config import Family, Joined, ModelConfig
from tts_jax.models.rope import ROPE_KEYS
from tts_jax.models.windows import WindowKeys


class Phi3(Family):
    architecture = "Phi3"
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    partial_rope = True

    def respell(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Its first configs had other names for LongRoPE."""
        return dict(keys) | {
            key: {name: "longrope" if x in ("su", "yarn") else x for name, x in keys[key].items()}
            for key in ROPE_KEYS
            if keys.get(key)
        }

    def window(self, keys: WindowKeys, layer: int) -> int | None:
        return keys.sliding_window or None

    def joined(self, config: ModelConfig) -> Joined:
        widths = (config.num_key_value_heads * width for width in config.qkv_widths)
        halves = dict.fromkeys(("mlp.gate_proj.weight", "mlp.up_proj.weight"), config.intermediate_size)
        return {
            "qkv_proj.weight": (0, {f"{part}_proj.weight": n for part, n in zip("qkv", widths, strict=True)}),
            "mlp.gate_up_proj.weight": (0, halves),
        }
