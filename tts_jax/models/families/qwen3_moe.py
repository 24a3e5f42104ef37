"""Qwen3 with experts in place of the MLP of some or all layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tts_jax.errors import CheckpointError, validated
from tts_jax.models.config import ExpertsConfig, Family, Joined, ModelConfig
from tts_jax.models.spec import LayerSpec


class Qwen3Moe(Family):
    architecture = "Qwen3Moe"
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 32768}
    fixed: ClassVar[Mapping[str, Any]] = {**Family.fixed, "use_sliding_window": False, "use_qk_norm": True}
    normalises_heads = True

    def derive(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        experts = validated(ExpertsConfig, keys, CheckpointError)
        width = keys.get("intermediate_size", experts.moe_intermediate_size * experts.num_experts_per_tok)
        return super().derive(keys) | {"experts": experts, "intermediate_size": width}

    def layer_spec(self, config: ModelConfig, layer: int) -> LayerSpec:
        assert config.experts
        spec = super().layer_spec(config, layer)
        return spec._replace(mlp="sparse") if config.experts.serve(layer) else spec

    def joined(self, config: ModelConfig) -> Joined:
        assert config.experts
        parts = dict.fromkeys(("experts.gate_proj", "experts.up_proj"), config.experts.moe_intermediate_size)
        return super().joined(config) | {"experts.gate_up_proj": (1, parts)}
