"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamp."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tts_jax.errors import CheckpointError, validated
from tts_jax.models.config import ExpertsConfig, Family, Joined, ModelConfig
from tts_jax.models.spec import LayerSpec
from tts_jax.models.windows import FULL, SLIDING, WindowKeys

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Family):
    architecture = "GptOss"
    defaults: ClassVar = {
        **{"max_position_embeddings": 131072, "rope_theta": 150_000, "rms_norm_eps": 1e-5},
        **{"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "attention_bias": True},
        **{"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    }
    fixed: ClassVar = {**Family.fixed, "use_sliding_window": True}
    layer_types = (FULL, SLIDING)
    attention_sinks = fused_experts = transposed_experts = True
    quantisation = "MXFP4"

    def respell(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        return dict(keys) if keys.get("rope_scaling") else {"rope_parameters": _YARN, **keys}

    def derive(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        own = {
            key: keys[key]
            for key in ("num_experts", "num_local_experts", "num_experts_per_tok")
            if key in keys
        }
        own |= {"moe_intermediate_size": keys.get("intermediate_size"), "norm_topk_prob": True}
        experts = validated(ExpertsConfig, own, CheckpointError)
        return super().derive(keys) | {"experts": experts, "clamped_swiglu": keys}

    def window(self, keys: WindowKeys, layer: int) -> int | None:
        return keys.window(layer, by_default=layer % 2 == 0)

    def layer_spec(self, config: ModelConfig, layer: int) -> LayerSpec:
        return super().layer_spec(config, layer)._replace(mlp="sparse")

    def joined(self, config: ModelConfig) -> Joined:
        return {"experts.gate_up_proj": (1, {"experts.gate_proj": 1, "experts.up_proj": 1})}
