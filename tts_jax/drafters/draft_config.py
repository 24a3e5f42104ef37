"""What the configs of drafters that read a target's features have in common."""

from collections.abc import Mapping
from typing import Any

from tts_jax.errors import CheckpointError
from tts_jax.models.config import ModelConfig
from tts_jax.models.config_file import read_config

_UNSUPPORTED_KEYS = ("attention_sink_bias", "use_swa", "causal_head", "parallel_drafting")
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "attention_value_scale": (1,),
    "partial_rotary_factor": (1,),
    "attention_mode": ("gqa", "mha"),
    "projector_type": ("dspark",),
    "markov_head_type": ("vanilla",),
}


def names(config: Mapping[str, Any]) -> str:
    """All that a config calls its kind, in lower case."""
    return f"{config.get('architectures', '')} {config.get('speculators_model_type', '')}".lower()


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of every layout in one place. A nested key overrides one at the top level."""
    parts = [config.get(name) or {} for name in ("transformer_layer_config", "dflash_config", "eagle_config")]
    if not all(isinstance(part, Mapping) for part in parts):
        raise CheckpointError("a nested config is not a JSON object")
    keys = {key: value for part in (config, *parts) for key, value in part.items() if value is not None}
    # vLLM's other spellings.
    if parts[1].get("causal") is not None:
        keys.setdefault("is_causal", keys["causal"])
    if parts[1].get("swa_window_size"):
        keys["sliding_window"] = keys["swa_window_size"]
    variants = [key for key in _UNSUPPORTED_KEYS if keys.get(key)]
    variants += [
        f"{key} {keys[key]!r}"
        for key, values in _SUPPORTED_VALUES.items()
        if keys.get(key, values[0]) not in values
    ]
    if variants:
        raise CheckpointError(f"drafters with {', '.join(variants)} are not supported")
    return keys


def layers_of(keys: Mapping[str, Any]) -> tuple[ModelConfig, tuple[int | None, ...]]:
    """The config of a drafter's layers, and each one's sliding window."""
    about_windows = ("architectures", "layer_types", "sliding_window")
    config = read_config({key: value for key, value in keys.items() if key not in about_windows})
    if config.model_type not in ("llama", "qwen3"):
        raise CheckpointError(f"drafters with layers of {config.model_type} are not supported")
    kinds = keys.get("layer_types") or ["full_attention"] * config.num_hidden_layers
    windows = {"full_attention": None, "sliding_attention": keys.get("sliding_window")}
    if len(kinds) != config.num_hidden_layers or not all(kind in windows for kind in kinds):
        raise CheckpointError(f"layer_types {kinds} are not supported for {config.num_hidden_layers} layers")
    if "sliding_attention" in kinds and not keys.get("sliding_window"):
        raise CheckpointError("layer_types name sliding_attention, but there is no sliding_window")
    return config, tuple(windows[kind] for kind in kinds)


def is_unused(stored: str, reduced_vocabulary: bool) -> bool:
    """Whether a tensor serves only training, or repeats another."""
    return stored == "t2d" or (stored == "d2t" and not reduced_vocabulary) or stored.startswith("verifier_")
