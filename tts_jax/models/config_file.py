"""Reads the keys of a `config.json` that mean the same in every family."""

import reprlib
from collections.abc import Mapping
from typing import Any

from tts_jax.errors import CheckpointError, validated
from tts_jax.models.config import Family, ModelConfig
from tts_jax.models.families import FAMILIES
from tts_jax.models.quantisation import USE_INSTEAD, read_quantisation
from tts_jax.models.rope import ROPE_KEYS, rope_keys

__all__ = ["USE_INSTEAD", "read_config", "text_part"]


def read_config(config: Mapping[str, Any]) -> ModelConfig:
    """Reads any spelling of a config, and refuses whatever the model would compute wrongly."""
    # Any other key that is null takes its default, but this one then means that there is no window.
    given = {key: x for key, x in text_part(config).items() if x is not None or key == "sliding_window"}
    given["model_type"] = str(given.get("model_type")).removesuffix("_text")
    family = _family_of(given)
    given = {**family.defaults, **given}
    for key in (*ROPE_KEYS, "quantization_config"):
        if not all(isinstance(each.get(key) or {}, Mapping) for each in (config, given)):
            raise CheckpointError(f"{key} is not a JSON object")
    given = family.respell(given)
    _require_one_rope(config, given)
    # The layers of a drafter come with no architecture, and it reads `is_causal` itself.
    _require_implemented(given, family, {"is_causal": True} if "architectures" in config else {})
    shared = {
        "family": family,
        "rope_parameters": rope_keys(given),
        "quantisation": read_quantisation(given.get("quantization_config")),
    }
    return validated(ModelConfig, given | shared | family.derive(given), CheckpointError)


def text_part(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a vision-language checkpoint's language model, or else the config itself."""
    if not isinstance(nested := config.get("text_config"), Mapping):
        return dict(config)
    outer = ("architectures", "tie_word_embeddings", "quantization_config", "dtype")
    return {**nested, **{key: config[key] for key in outer if config.get(key) is not None}}


def _family_of(config: Mapping[str, Any]) -> Family:
    model_type, named = config["model_type"], config.get("architectures", [])
    if not isinstance(named, list | tuple):
        raise CheckpointError("architectures is not a list")
    family = FAMILIES.get(model_type)
    heads = ("ForCausalLM", "ForConditionalGeneration")
    if family is None or (named and not any(family.architecture + head in named for head in heads)):
        known = ", ".join(each.architecture for each in FAMILIES.values())
        raise CheckpointError(
            f"the architecture {named} with model_type {model_type!r} is not supported; use {known}"
        )
    return family


def _require_one_rope(outer: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """Refuses the edits that transformers reads otherwise than their author meant."""
    rope = rope_keys(config)
    for key in ROPE_KEYS if "text_config" in outer else ():
        meant = rope_keys({**config, "rope_scaling": outer.get(key)}) if outer.get(key) else rope
        if any(meant.get(name) != rope.get(name) for name in ("rope_type", "factor")):
            raise CheckpointError(
                f"{key} has no effect outside text_config; put its keys in text_config's rope_parameters"
            )
    if config.get("rope_scaling") and config.get("rope_parameters"):
        replaced = rope_keys({**config, "rope_scaling": None})
        if lost := [name for name in ("rope_theta", "partial_rotary_factor") if rope[name] != replaced[name]]:
            raise CheckpointError(
                f"rope_scaling would replace rope_parameters, and change its {lost[0]} from "
                f"{replaced[lost[0]]} to {rope[lost[0]]}; put its keys in rope_parameters"
            )


def _require_implemented(config: Mapping[str, Any], family: Family, also_fixed: Mapping[str, Any]) -> None:
    kinds, model_type = config.get("layer_types") or (), config["model_type"]
    if not isinstance(kinds, list | tuple):
        raise CheckpointError("layer_types is not a list")
    if unknown := set(map(str, kinds)).difference(family.layer_types):
        raise CheckpointError(f"layer_types {sorted(unknown)} are not supported for {model_type}")
    for key, implemented in {**family.fixed, **also_fixed}.items():
        if config.get(key, implemented) not in (implemented, {}):
            raise CheckpointError(f"{key} {reprlib.repr(config[key])} is not supported for {model_type}")
