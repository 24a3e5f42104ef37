"""The shape of a model, read from a transformers `config.json`."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import pydantic
from jaxtyping import Array, Int
from pydantic import PositiveFloat, PositiveInt

from tts_jax.errors import CheckpointError, validated
from tts_jax.models.rope import Rope, Rotation


class Family(NamedTuple):
    """What sets a `model_type` apart. `defaults` fill keys that its configs may leave out."""

    architecture: str
    normalises_heads: bool
    defaults: Mapping[str, int]


FAMILIES = {
    "llama": Family("LlamaForCausalLM", False, {"max_position_embeddings": 2048}),
    "qwen3": Family("Qwen3ForCausalLM", True, {"max_position_embeddings": 32768, "head_dim": 128}),
}


class ModelConfig(pydantic.BaseModel, frozen=True):
    """Fields keep the names that they have in `config.json`."""

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt = pydantic.Field(
        default_factory=lambda fields: fields.get("num_attention_heads", 1)
    )
    head_dim: PositiveInt = pydantic.Field(
        default_factory=lambda fields: fields.get("hidden_size", 1) // fields.get("num_attention_heads", 1)
    )
    max_position_embeddings: PositiveInt
    rope_parameters: Rope
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        """Reads either spelling of a config, and refuses whatever the model would compute wrongly."""
        given = {key: value for key, value in config.items() if value is not None}
        family = _family_of(given)
        _refuse_unsupported(given)
        given = {**family.defaults, **given}
        rope = given.get("rope_scaling") or given.get("rope_parameters", {})
        given["rope_parameters"] = {
            "rope_type": rope.get("type", "default"),
            "rope_theta": given.get("rope_theta", 10_000),
            "partial_rotary_factor": given.get("partial_rotary_factor", 1),
            "original_max_position_embeddings": given["max_position_embeddings"],
            **{key: value for key, value in rope.items() if value is not None},
        }
        return validated(cls, given, CheckpointError)

    @pydantic.model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        return self

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def context_length(self) -> int:
        return max(self.max_position_embeddings, self.rope_parameters.extended_context)

    def rotation(self, positions: Int[Array, "B N"]) -> Rotation:
        return self.rope_parameters.at(positions, self.head_dim)

    def is_redundant(self, tensor: str) -> bool:
        """Whether `tensor` is one that checkpoints may store although the config determines it."""
        tied_head = self.tie_word_embeddings and tensor == "lm_head.weight"
        return tied_head or tensor.endswith(".rotary_emb.inv_freq")


def _family_of(config: Mapping[str, Any]) -> Family:
    model_type = config.get("model_type")
    family = FAMILIES.get(str(model_type))
    named = config.get("architectures", [])
    if family is None or (named and family.architecture not in named):
        known = ", ".join(each.architecture for each in FAMILIES.values())
        raise CheckpointError(
            f"the architecture {named} with model_type {model_type!r} is not supported; use {known}"
        )
    return family


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    if quantisation := config.get("quantization_config"):
        method = quantisation.get("quant_method")
        raise CheckpointError(f"quantisation {method!r} is not supported; use an unquantised copy")
    if other_layers := set(config.get("layer_types", ())) - {"full_attention"}:
        raise CheckpointError(f"layer_types {sorted(other_layers)} are not supported")
    # Qwen configs name a window that stays unused unless `use_sliding_window` is set.
    windowed = config.get("use_sliding_window", config["model_type"] == "llama")
    if windowed and "sliding_window" in config and "layer_types" not in config:
        raise CheckpointError(f"a sliding window ({config['sliding_window']}) is not supported")
