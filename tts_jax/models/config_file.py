"""Reads the keys of a `config.json` that mean the same in every family."""

from collections.abc import Mapping
from typing import Any

from tts_jax.errors import CheckpointError, validated
from tts_jax.models.config import Family, ModelConfig
from tts_jax.models.families import FAMILIES

USE_INSTEAD = "use the model's block-scaled FP8 (e4m3) copy, or its unquantised one with --quantize int8"

_ROPE_KEYS = ("rope_scaling", "rope_parameters")


def read_config(config: Mapping[str, Any]) -> ModelConfig:
    """Reads any spelling of a config, and refuses whatever the model would compute wrongly."""
    given = {key: value for key, value in text_part(config).items() if value is not None}
    given["model_type"] = str(given.get("model_type")).removesuffix("_text")
    family = _family_of(given)
    given = {**family.defaults, **given}
    for key in (*_ROPE_KEYS, "quantization_config"):
        if not all(isinstance(each.get(key) or {}, Mapping) for each in (config, given)):
            raise CheckpointError(f"{key} is not a JSON object")
    _require_one_rope(config, given)
    derived = family.derive(given)
    _require_known_layers(given, family)
    shared = {
        "family": family,
        "rope_parameters": _rope(given),
        "weight_block_size": _weight_block_size(given),
        "modules_to_not_convert": given.get("quantization_config", {}).get("modules_to_not_convert") or (),
    }
    return validated(ModelConfig, given | shared | derived, CheckpointError)


def text_part(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a vision-language checkpoint's language model, or else the config itself."""
    if not isinstance(nested := config.get("text_config"), Mapping):
        return dict(config)
    outer = ("architectures", "tie_word_embeddings", "quantization_config", "dtype")
    return {**nested, **{key: config[key] for key in outer if config.get(key) is not None}}


def _family_of(config: Mapping[str, Any]) -> Family:
    model_type, named = config["model_type"], config.get("architectures", [])
    family = FAMILIES.get(model_type)
    heads = ("ForCausalLM", "ForConditionalGeneration")
    if family is None or (named and not any(family.architecture + head in named for head in heads)):
        known = ", ".join(each.architecture for each in FAMILIES.values())
        raise CheckpointError(
            f"the architecture {named} with model_type {model_type!r} is not supported; use {known}"
        )
    return family


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters", {})
    return {
        "rope_type": rope.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10_000),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1),
        "original_max_position_embeddings": config["max_position_embeddings"],
        **{key: value for key, value in rope.items() if value is not None},
    }


def _require_one_rope(outer: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """Refuses the edits that transformers reads otherwise than their author meant."""
    rope = _rope(config)
    for key in _ROPE_KEYS if "text_config" in outer else ():
        meant = _rope({**config, "rope_scaling": outer.get(key)}) if outer.get(key) else rope
        if any(meant.get(name) != rope.get(name) for name in ("rope_type", "factor")):
            raise CheckpointError(
                f"{key} has no effect outside text_config; put its keys in text_config's rope_parameters"
            )
    if config.get("rope_scaling") and config.get("rope_parameters"):
        replaced = _rope({**config, "rope_scaling": None})
        if lost := [name for name in ("rope_theta", "partial_rotary_factor") if rope[name] != replaced[name]]:
            raise CheckpointError(
                f"rope_scaling would replace rope_parameters, and change its {lost[0]} from "
                f"{replaced[lost[0]]} to {rope[lost[0]]}; put its keys in rope_parameters"
            )


def _require_known_layers(config: Mapping[str, Any], family: Family) -> None:
    kinds = config.get("layer_types")
    if unknown := set(kinds or ()).difference(family.layer_types):
        raise CheckpointError(f"layer_types {sorted(unknown)} are not supported")
    # Qwen configs name a window that stays unused unless `use_sliding_window` is set.
    if config.get("use_sliding_window") and "sliding_window" in config and kinds is None:
        raise CheckpointError(f"a sliding window ({config['sliding_window']}) is not supported")


def _weight_block_size(config: Mapping[str, Any]) -> Any:
    if not (quantisation := config.get("quantization_config")):
        return None
    method, block = quantisation.get("quant_method"), quantisation.get("weight_block_size")
    if method != "fp8" or not block or quantisation.get("fmt", "e4m3") != "e4m3":
        raise CheckpointError(
            f"quantisation {method!r} with weight_block_size {block} is not supported; {USE_INSTEAD}"
        )
    return block
