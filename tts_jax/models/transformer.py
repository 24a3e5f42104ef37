"""The decoder-only transformer that every supported family shares."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tts_jax.models import sharding
from tts_jax.models.attention import Attention, Context
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache, Entries
from tts_jax.models.config import ModelConfig
from tts_jax.models.deltanet import DeltaNet
from tts_jax.models.experts import SparseMLP
from tts_jax.models.layers import MLP, Embedding, Head, RMSNorm
from tts_jax.models.spec import LayerSpec
from tts_jax.models.stacks import scan_stacks, stacked


class Reading(NamedTuple):
    """What a forward pass makes of a block.

    Attributes:
        hidden: The input of the output head.
        features: The residual stream at each tap, side by side.
        entries: What the cache needs to commit any path through the block.
    """

    hidden: Float[Array, "B N H"]
    features: Float[Array, "B N F"]
    entries: Entries


def stream_norm(config: ModelConfig) -> RMSNorm:
    return RMSNorm(config.hidden_size, config.rms_norm_eps, zero_centred=config.family.zero_centred_norms)


class Layer(nnx.Module):
    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        self.spec = spec
        self.input_layernorm, self.post_attention_layernorm = stream_norm(config), stream_norm(config)
        if config.deltanet and spec.mixer == "deltanet":
            self.linear_attn = DeltaNet(config, config.deltanet)
        else:
            self.self_attn = Attention(config)
        size, family = config.hidden_size, config.family
        self.mlp = (
            SparseMLP(size, config.experts, config.clamped_swiglu)
            if config.experts and spec.mlp == "sparse"
            else MLP(size, config.intermediate_size, bias=config.mlp_bias, activation=family.activation)
        )
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = (
            stream_norm(config) if family.norms_after_sublayers else None for _ in range(2)
        )

    def __call__(self, stream: Float[Array, "B N H"], context: Context) -> tuple[Float[Array, "B N H"], Any]:
        """Also gives this layer's part of the `Entries`."""
        mixer = self.linear_attn if self.spec.mixer == "deltanet" else self.self_attn
        mixed, fresh = mixer(self.input_layernorm(stream), context)
        like = self.input_layernorm.weight.get_value()
        if self.pre_feedforward_layernorm and self.post_feedforward_layernorm:
            stream += self.post_attention_layernorm(sharding.by_rows(mixed, like))
            outputs = sharding.by_rows(self.mlp(self.pre_feedforward_layernorm(stream)), like)
            return stream + self.post_feedforward_layernorm(outputs), fresh
        stream = sharding.by_rows(stream + mixed, like)
        return sharding.by_rows(stream + self.mlp(self.post_attention_layernorm(stream)), like), fresh


def run_layers(
    config: ModelConfig,
    layers: Sequence[Layer],
    norm: RMSNorm,
    stream: Float[Array, "B N H"],
    block: Block,
    cache: Cache,
    taps: tuple[int, ...] = (),
    earlier: Entries | None = None,
) -> Reading:
    """Runs stacked `layers` and the final `norm` over the embeddings of `block`.

    Tap i is the residual stream after i layers. As in transformers, the last has the final norm.
    """
    stream, kinds = block.zero_padding(stream), [layer.spec.rope for layer in layers]
    rotations = {kind: config.rotation(block.positions, kind) for kind in dict.fromkeys(kinds)}
    visible = [block.visible(cache, layer.spec, slot) for slot, layer in enumerate(layers)]
    depth = config.num_hidden_layers
    inner = sorted(set(taps) - {0, depth})

    def apply(carry: tuple[Array, Any], layer: Layer, slot: int, index: Array) -> tuple[Any, Any]:
        stream, tapped = carry
        context = Context(
            cache.layers[slot],
            index,
            visible[slot],
            rotations[kinds[slot]],
            earlier[slot] if earlier else None,
        )
        stream, fresh = layer(stream, context)
        # Where the scan is unrolled, these choices are made by the compiler.
        done = index * len(layers) + slot + 1
        return (stream, {tap: jnp.where(done == tap, stream, x) for tap, x in tapped.items()}), fresh

    (output, tapped), entries = scan_stacks(apply, (stream, dict.fromkeys(inner, stream)), layers)
    streams = {0: stream, depth: norm(output)} | tapped
    features = jnp.concatenate([stream[..., :0], *(streams[tap] for tap in taps)], axis=-1)
    return Reading(streams[depth], features, entries)


class Body(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.embed_tokens = Embedding(config.hidden_size, config.vocab_size)
        self.layers = stacked(functools.partial(Layer, config), config.layer_specs)
        self.norm = stream_norm(config)


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.model = Body(config)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else Head(config.hidden_size, config.vocab_size)

    def read(
        self,
        block: Block,
        cache: Cache,
        taps: tuple[int, ...] = (),
        earlier: Entries | None = None,
        hints: Float[Array, "B N H"] | float = 0.0,
    ) -> Reading:
        """The forward pass, with `hints` added to the embeddings."""
        body = self.model
        stream = body.embed_tokens.lookup(block.tokens)
        if self.config.family.scales_embedding:
            # As in transformers, the factor is rounded to the dtype of the weights.
            stream *= jnp.asarray(self.config.hidden_size**0.5, body.norm.weight[...].dtype)
        return run_layers(self.config, body.layers, body.norm, stream + hints, block, cache, taps, earlier)

    def logits(self, hidden: Float[Array, "B N H"]) -> Float[Array, "B N V"]:
        return (self.lm_head or self.model.embed_tokens)(hidden)
