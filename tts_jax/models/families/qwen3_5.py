"""Qwen3.5: DeltaNet layers, with gated attention in every few."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tts_jax.errors import CheckpointError, validated
from tts_jax.models.config import DeltaNetConfig, Family, Joined, ModelConfig
from tts_jax.models.spec import LayerSpec


class Qwen35(Family):
    architecture = "Qwen3_5"
    defaults: ClassVar = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}
    fixed: ClassVar[Mapping[str, Any]] = {
        **Family.fixed,
        "use_sliding_window": False,
        "attn_output_gate": True,
        "output_gate_type": "swish",
    }
    layer_types = ("full_attention", "linear_attention")
    normalises_heads = gated_attention = zero_centred_norms = partial_rope = True
    other_networks = ("model.visual.", "mtp.")

    def derive(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        derived = super().derive(keys) | {"deltanet": validated(DeltaNetConfig, keys, CheckpointError)}
        if (kinds := keys.get("layer_types")) is not None:
            layers = [layer for layer, kind in enumerate(kinds or ()) if kind == "linear_attention"]
        else:
            interval = keys.get("full_attention_interval", 4)
            layers = [layer for layer in range(keys.get("num_hidden_layers", 0)) if (layer + 1) % interval]
        return derived | {"recurrent_layers": layers}

    def layer_spec(self, config: ModelConfig, layer: int) -> LayerSpec:
        spec = super().layer_spec(config, layer)
        return spec._replace(mixer="deltanet") if layer in config.recurrent_layers else spec

    def joined(self, config: ModelConfig) -> Joined:
        assert config.deltanet
        widths = dict(zip("qkv", config.deltanet.widths, strict=True))
        return super().joined(config) | {
            "in_proj_qkv.weight": (0, {f"in_proj_{part}.weight": n for part, n in widths.items()}),
            "conv1d.weight": (0, {f"conv1d_{part}": n for part, n in widths.items()}),
        }
