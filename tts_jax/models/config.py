"""The spec of a model, which its family makes of a transformers `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import pydantic
from jaxtyping import Array, Int
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from tts_jax.errors import CheckpointError, validated
from tts_jax.models.quantisation import Quantisation
from tts_jax.models.rope import Rope, unrotated
from tts_jax.models.spec import LayerSpec, RopeKind
from tts_jax.models.windows import FULL, WindowKeys
from tts_jax.ops import Rotation

Joined = dict[str, tuple[int, dict[str, int]]]
"""By the end of a published name: the axis along which it is joined, and the size of each part.

A longer axis holds the parts in turn, again and again.
"""


@dataclasses.dataclass(frozen=True)
class Family:
    """What sets a `model_type` apart. Each file in `families` overrides what differs from a Llama.

    Attributes:
        architecture: What the names of its classes in transformers start with.
        defaults: Fill keys that its configs may leave out.
        fixed: Keys that change the arithmetic, with the only value of each that is implemented.
        layer_types: Those that its configs may name.
        qkv_bias: Whether queries, keys and values have a bias even where the output has none.
        attention_sinks: Whether each head has a learned score for attending to nothing.
        gated_attention: Whether each query comes with a gate for its head's output.
        zero_centred_norms: Whether the norms of the stream and of the heads scale by 1 + weight.
        scales_embedding: Whether embeddings are multiplied by the square root of their size.
        partial_rope: Whether RoPE may turn only a part of each head.
        fused_experts: Whether it is published with a layer's experts in one tensor.
        transposed_experts: Whether those are published as [experts, in, out], unless quantised.
        quantisation: The one in which its checkpoints may be.
        text_prefix: What the names of its tensors may start with, beside other networks.
        other_networks: What the names of tensors outside its language model start with.
    """

    architecture: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]]
    fixed: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "silu",
        **dict.fromkeys(("attention_chunk_size", "dual_chunk_attention_config", "per_layer_config")),
    }
    layer_types: ClassVar[tuple[str, ...]] = (FULL,)
    activation: ClassVar[Literal["silu", "gelu"]] = "silu"
    qkv_bias: ClassVar[bool] = False
    attention_sinks: ClassVar[bool] = False
    normalises_heads: ClassVar[bool] = False
    gated_attention: ClassVar[bool] = False
    zero_centred_norms: ClassVar[bool] = False
    norms_after_sublayers: ClassVar[bool] = False
    scales_embedding: ClassVar[bool] = False
    partial_rope: ClassVar[bool] = False
    fused_experts: ClassVar[bool] = False
    transposed_experts: ClassVar[bool] = False
    quantisation: ClassVar[str] = "FP8"
    text_prefix: ClassVar[str] = ""
    other_networks: ClassVar[tuple[str, ...]] = ()

    def respell(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """A config's keys, with any that this family spells in its own way spelled as others do."""
        return dict(keys)

    def derive(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of `ModelConfig` that are worked out from a config's keys, and not copied."""
        own = validated(WindowKeys, keys, CheckpointError)
        return {
            **dict.fromkeys(("experts", "clamped_swiglu", "deltanet", "local_rope", "query_pre_attn_scalar")),
            **dict.fromkeys(("recurrent_layers", "layers_without_rope"), ()),
            "windows": [self.window(own, layer) for layer in range(own.num_hidden_layers)],
        }

    def window(self, keys: WindowKeys, layer: int) -> int | None:
        return None

    def layer_spec(self, config: "ModelConfig", layer: int) -> LayerSpec:
        rope: RopeKind = "none" if layer in config.layers_without_rope else "global"
        return LayerSpec(window=config.windows[layer], rope=rope)

    def joined(self, config: "ModelConfig") -> Joined:
        """The published tensors that hold several projections."""
        return {}


class ExpertsConfig(pydantic.BaseModel, frozen=True):
    num_experts: PositiveInt = pydantic.Field(
        validation_alias=pydantic.AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    shared_expert_intermediate_size: NonNegativeInt = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def serve(self, layer: int) -> bool:
        return layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0


class ClampedSwiGLU(pydantic.BaseModel, frozen=True, alias_generator="swiglu_{}".format):
    alpha: PositiveFloat
    limit: PositiveFloat


class DeltaNetConfig(pydantic.BaseModel, frozen=True, alias_generator="linear_{}".format):
    num_key_heads: PositiveInt
    num_value_heads: PositiveInt
    key_head_dim: PositiveInt
    value_head_dim: PositiveInt
    conv_kernel_dim: PositiveInt

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of all the queries, all the keys and all the values."""
        keys = self.num_key_heads * self.key_head_dim
        return keys, keys, self.num_value_heads * self.value_head_dim


class ModelConfig(pydantic.BaseModel, frozen=True):
    """Fields that are copied from `config.json` keep the names that they have there."""

    family: Family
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
    local_rope: Rope | None = None
    layers_without_rope: tuple[int, ...] = ()
    windows: tuple[PositiveInt | None, ...]
    query_pre_attn_scalar: PositiveFloat | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    experts: ExpertsConfig | None = None
    clamped_swiglu: ClampedSwiGLU | None = None
    deltanet: DeltaNetConfig | None = None
    recurrent_layers: tuple[int, ...] = ()
    quantisation: Quantisation | None = None

    @pydantic.model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        for rope in filter(None, (self.rope_parameters, self.local_rope)):
            if rope.partial_rotary_factor != 1 and not self.family.partial_rope:
                raise ValueError(f"a partial_rotary_factor is not supported for {self.model_type}")
            rope.require_fit(self.head_dim)
        if self.quantisation and self.quantisation.format != self.family.quantisation:
            raise ValueError(f"{self.quantisation.format} is not supported for {self.model_type}")
        if self.deltanet and self.deltanet.num_value_heads % self.deltanet.num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        if len(self.recurrent_layers) >= self.num_hidden_layers:
            raise ValueError("a model with no full_attention among its layer_types is not supported")
        return self

    @property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        return tuple(self.family.layer_spec(self, layer) for layer in range(self.num_hidden_layers))

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        """Of one key head's queries with any gates, of its key and of its value."""
        queries = self.num_attention_heads // self.num_key_value_heads * (1 + self.family.gated_attention)
        return queries * self.head_dim, self.head_dim, self.head_dim

    @property
    def context_length(self) -> int:
        ropes = filter(None, (self.rope_parameters, self.local_rope))
        return min(rope.context_length(self.max_position_embeddings) for rope in ropes)

    @property
    def window(self) -> int | None:
        """The widest of any layer, unless the context never outgrows that."""
        widest = max(filter(None, self.windows), default=None)
        return widest if widest and widest < self.context_length else None

    @property
    def weight_block_size(self) -> tuple[int, int] | None:
        """None unless the checkpoint is quantised."""
        return self.quantisation.block if self.quantisation else None

    def rotation(self, positions: Int[Array, "B N"], kind: RopeKind = "global") -> Rotation:
        rope = {"global": self.rope_parameters, "local": self.local_rope, "none": None}[kind]
        return rope.at(positions, self.head_dim) if rope else unrotated(positions, self.head_dim)

    def is_redundant(self, tensor: str) -> bool:
        """Whether `tensor` is one that checkpoints may store although the config determines it."""
        tied_head = self.tie_word_embeddings and tensor == "lm_head.weight"
        return tied_head or tensor.endswith(".rotary_emb.inv_freq")
