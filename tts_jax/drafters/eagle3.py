"""EAGLE-3: one layer that pairs a feature with the next token, and then feeds on its own output."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jaxtyping import Array, Float
from pydantic import NonNegativeInt, PositiveInt

from tts_jax.drafters import draft_config
from tts_jax.drafters.network import DraftNetwork
from tts_jax.errors import CheckpointError, validated
from tts_jax.models.attention import Attention, Context
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache, Entries
from tts_jax.models.config import ModelConfig
from tts_jax.models.layers import MLP, Embedding, Head, Linear, RMSNorm, in_target_vocabulary, placeholder
from tts_jax.models.spec import LayerSpec

_TAPS = 3


class Eagle3Config(pydantic.BaseModel, frozen=True):
    """The keys that EAGLE-3 adds to a Llama's.

    Attributes:
        taps: The target's layers before each feature. With none, they follow from its depth.
        norm_output: Whether the output is normalised before it is fed back, as in EAGLE 3.1.
        norm_before_head: False only where an adapter of version 1 was trained without that norm.
    """

    taps: tuple[NonNegativeInt, ...] | None
    window: PositiveInt | None
    draft_vocab_size: PositiveInt
    target_hidden_size: PositiveInt
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_head: bool = True


class PairLayer(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        size, epsilon = config.hidden_size, config.rms_norm_eps
        self.input_layernorm, self.hidden_norm = RMSNorm(size, epsilon), RMSNorm(size, epsilon)
        self.self_attn = Attention(config, input_size=2 * size)
        self.post_attention_layernorm = RMSNorm(size, epsilon)
        self.mlp = MLP(size, config.intermediate_size, bias=config.mlp_bias)


class Eagle3(nnx.Module):
    def __init__(self, config: ModelConfig, own: Eagle3Config) -> None:
        self.config, self.own = config, own
        size, epsilon, tap_size = config.hidden_size, config.rms_norm_eps, own.target_hidden_size
        self.embed_tokens = Embedding(size, config.vocab_size)
        self.input_norm = RMSNorm(_TAPS * tap_size, epsilon) if own.norm_before_fc else None
        self.fc_norm = nnx.List([RMSNorm(tap_size, epsilon) for _ in range(_TAPS)]) if own.fc_norm else None
        self.fc = Linear(_TAPS * tap_size, size)
        self.midlayer = PairLayer(config)
        self.norm = RMSNorm(size, epsilon)
        self.lm_head = Head(size, own.draft_vocab_size)
        reduced = own.draft_vocab_size < config.vocab_size
        self.d2t = nnx.Param(placeholder(own.draft_vocab_size)) if reduced else None

    def from_features(self, features: Float[Array, "B N F"]) -> Float[Array, "B N H"]:
        if self.input_norm:
            features = self.input_norm(features)
        if self.fc_norm:
            taps = zip(self.fc_norm, jnp.split(features, _TAPS, axis=-1), strict=True)
            features = jnp.concatenate([norm(tap) for norm, tap in taps], axis=-1)
        return self.fc(features)

    def from_output(self, output: Float[Array, "B N H"]) -> Float[Array, "B N H"]:
        return self.norm(output) if self.own.norm_output else output

    def step(
        self, hidden: Float[Array, "B N H"], block: Block, cache: Cache, earlier: Entries | None = None
    ) -> tuple[Float[Array, "B N H"], Entries]:
        layer, rotate = self.midlayer, self.config.rotation(block.positions)
        hidden, embedded = map(block.zero_padding, (hidden, self.embed_tokens.lookup(block.tokens)))
        normed = layer.hidden_norm(hidden)
        # The cache and the entries are stacks of one layer.
        own_earlier = earlier[0] if earlier else None
        context = Context(
            cache.layers[0], 0, block.visible(cache, LayerSpec(window=self.own.window)), rotate, own_earlier
        )
        attended, fresh = layer.self_attn(
            jnp.concatenate([layer.input_layernorm(embedded), normed], -1), context
        )
        stream = attended + (normed if self.own.norm_before_residual else hidden)
        output = stream + layer.mlp(layer.post_attention_layernorm(stream))
        return output, jax.tree.map(lambda x: x[None], (fresh,))

    def logits(self, output: Float[Array, "B N H"]) -> Float[Array, "B N V"]:
        return in_target_vocabulary(self.own_logits(output), self.d2t, self.config.vocab_size)

    def own_logits(self, output: Float[Array, "B N H"]) -> Float[Array, "B N W"]:
        """Over the draft vocabulary."""
        return self.lm_head(self.norm(output) if self.own.norm_before_head else output)


@dataclasses.dataclass(frozen=True)
class Eagle3Model(DraftNetwork[Eagle3]):
    own: Eagle3Config

    @classmethod
    def recognise(cls, config: Mapping[str, Any]) -> Self | None:
        """Reads the original layout, and those of SpecForge and speculators."""
        # The original layout calls itself a Llama, and only its vocabulary tells it apart.
        is_original = "draft_vocab_size" in config and not config.get("speculators_model_type")
        if not (is_original or "eagle3" in draft_config.names(config)):
            return None
        keys, is_speculators = draft_config.flatten(config), "speculators_model_type" in config
        if not is_speculators and "eagle3" not in str(config.get("architectures")).lower():
            # The original code builds one layer, and its config for Vicuna gives the target's 40.
            keys["num_hidden_layers"] = 1
        # Only speculators has a Qwen3 layer; the others are Llama's, whatever their config is called.
        layers, windows = draft_config.layers_of(keys if is_speculators else {**keys, "model_type": "llama"})
        if len(windows) != 1:
            raise CheckpointError(f"EAGLE-3 drafters with {len(windows)} layers are not supported")
        ids = keys.get("eagle_aux_hidden_state_layer_ids") or keys.get("target_layer_ids")
        if ids and len(ids) != _TAPS:
            raise CheckpointError(f"EAGLE-3 drafters with {len(ids)} taps are not supported")
        # speculators counts the layers before a tap; the others name the layer whose output it is.
        top_level = config.get("eagle_aux_hidden_state_layer_ids")
        own = {
            "draft_vocab_size": layers.vocab_size,
            "target_hidden_size": layers.hidden_size,
            **keys,
            "taps": top_level or (ids and [layer + 1 for layer in ids]),
            "window": windows[0],
        }
        return cls(layers, validated(Eagle3Config, own, CheckpointError))

    def build(self) -> Eagle3:
        return Eagle3(self.config, self.own)

    def taps(self, target_layers: int) -> tuple[int, ...]:
        return self.own.taps or default_taps(target_layers)

    @property
    def target_sizes(self) -> dict[str, int | None]:
        return {"hidden_size": self.own.target_hidden_size, "vocab_size": self.config.vocab_size}

    @property
    def borrowable(self) -> frozenset[str]:
        same_width = self.own.target_hidden_size == self.config.hidden_size
        return frozenset({"embed_tokens.weight"} if same_width else ())

    def own_name(self, stored: str) -> str | None:
        reduced = self.own.draft_vocab_size < self.config.vocab_size
        if draft_config.is_unused(stored, reduced) or stored.endswith(".inv_freq"):
            return None
        return stored.replace("layers.0.", "midlayer.")


def default_taps(target_layers: int) -> tuple[int, ...]:
    return 2, target_layers // 2, target_layers - 3
