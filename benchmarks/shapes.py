"""The configs of real models, for benchmarks that need no weights."""

from typing import Any


def _qwen3(hidden: int, inner: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
    }


QWEN3_8B = _qwen3(4096, 12_288, 36, 32)

QWEN3_30B: dict[str, Any] = _qwen3(2048, 6144, 48, 32) | {
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

QWEN35_122B: dict[str, Any] = {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248_320,
    "hidden_size": 3072,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "max_position_embeddings": 262_144,
    "rope_theta": 1e7,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 64,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
    "mtp_num_hidden_layers": 1,
}

QWEN35_35B = QWEN35_122B | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

FOR_COSTS = {"Qwen3-8B": QWEN3_8B, "Qwen3-30B-A3B": QWEN3_30B, "Qwen3.5-35B-A3B": QWEN35_35B}

_FOUR_LAYERS = {
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "tie_word_embeddings": True,
}
_FEW_EXPERTS = {"num_experts": 32, "moe_intermediate_size": 384}
_SMALL_QWEN3 = _qwen3(1024, 3072, 4, 16) | _FOUR_LAYERS

FOR_FEATURES = {
    "Qwen3": _SMALL_QWEN3,
    "Llama": _SMALL_QWEN3 | {"model_type": "llama", "vocab_size": 128_256, "head_dim": 64},
    "Qwen3 MoE": QWEN3_30B | _FOUR_LAYERS | _FEW_EXPERTS,
    "Qwen3.5 MoE": QWEN35_35B | _FOUR_LAYERS | _FEW_EXPERTS | {"linear_num_value_heads": 16},
}
"""As wide as Qwen3-0.6B."""

_DENSE = _qwen3(1024, 3072, 2, 8) | {"vocab_size": 32_000, "num_key_value_heads": 2, "pad_token_id": None}
_SPARSE = _DENSE | _FEW_EXPERTS | {"num_experts_per_tok": 4}
_HYBRID = _SPARSE | {
    **{key: value for key, value in QWEN35_35B.items() if key.startswith(("linear_", "shared_"))},
    **{"linear_num_key_heads": 8, "linear_num_value_heads": 16, "num_attention_heads": 4, "head_dim": 256},
    "layer_types": ["linear_attention", "full_attention"],
}

FOR_FAMILIES = {
    name: config | {"model_type": name}
    for name, config in {
        **dict.fromkeys(("llama", "qwen2", "qwen3", "phi3"), _DENSE),
        "mistral": _DENSE | {"sliding_window": 4096},
        "smollm3": _DENSE | {"no_rope_layer_interval": 2},
        "gemma3_text": _DENSE
        | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256}
        | {"sliding_window": 512, "sliding_window_pattern": 2},
        # transformers holds all of this family's scores at once, which takes 2 GB for each copy.
        "gpt_oss": _DENSE
        | {
            "num_key_value_heads": 1,
            "head_dim": 64,
            "sliding_window": 128,
            "max_position_embeddings": 131_072,
        }
        | {"intermediate_size": 768, "num_local_experts": 16, "num_experts_per_tok": 4},
        "qwen3_moe": _SPARSE,
        **dict.fromkeys(("qwen3_next", "qwen3_5_moe_text"), _HYBRID),
    }.items()
}
"""Two layers as wide as Qwen3-0.6B's, one of each kind, and a vocabulary that does not outweigh them."""


def tiny(config: dict[str, Any]) -> dict[str, Any]:
    """The same kinds of layers, small enough for a rehearsal on a CPU."""
    sizes = {
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "num_experts": 16,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "max_position_embeddings": 512,
    }
    return {key: sizes.get(key, value) for key, value in config.items()}


def dflash_for(target: dict[str, Any]) -> dict[str, Any]:
    """Five layers and a block of 16, shaped as the published drafter of Qwen3-8B is."""
    size = target["hidden_size"]
    return _qwen3(size, 3 * size, 5, 32) | {
        "architectures": ["DFlashDraftModel"],
        "vocab_size": target["vocab_size"],
        "num_target_layers": target["num_hidden_layers"],
        "block_size": 16,
        "dflash_config": {"mask_token_id": 0},
    }
