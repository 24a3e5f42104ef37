"""The decoder-only transformer that every supported family shares."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tts_jax.models import sharding
from tts_jax.models.attention import Attention
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache, Entries
from tts_jax.models.config import ModelConfig
from tts_jax.models.deltanet import DeltaNet
from tts_jax.models.experts import SparseMLP
from tts_jax.models.layers import MLP, Embedding, Head, RMSNorm
from tts_jax.models.rope import Rotation
from tts_jax.models.window import WHOLE, Window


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
    return RMSNorm(config.hidden_size, config.rms_norm_eps, zero_centred=config.family.hybrid)


class Layer(nnx.Module):
    def __init__(self, config: ModelConfig, place: int = 0) -> None:
        self.input_layernorm, self.post_attention_layernorm = stream_norm(config), stream_norm(config)
        self.recurrent = place in config.recurrent_layers
        if config.deltanet and self.recurrent:
            self.linear_attn = DeltaNet(config, config.deltanet)
        else:
            self.self_attn = Attention(config)
        self.mlp = (
            SparseMLP(config.hidden_size, config.experts)
            if config.experts and config.experts.serve(place)
            else MLP(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        )

    # Layers are unrolled, since a scan would copy each one's weights on every step. With `jit`
    # each kind is still traced only once.
    @jax.jit
    def __call__(
        self, stream: Float[Array, "B N H"], cached: Any, block: Block, rotate: Rotation, *earlier: Any
    ) -> tuple[Float[Array, "B N H"], Any]:
        """Takes this layer's part of a `Cache`, and gives its `Entries`."""
        inputs, like = self.input_layernorm(stream), self.input_layernorm.weight.get_value()
        fresh: Any
        if self.recurrent:
            mixed, fresh = self.linear_attn(inputs, cached, block.sees_block)
        else:
            mixed, fresh = self.self_attn(inputs, cached, block, rotate, *earlier)
        stream = sharding.by_rows(stream + mixed, like)
        return sharding.by_rows(stream + self.mlp(self.post_attention_layernorm(stream)), like), fresh


class Body(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.embed_tokens = Embedding(config.hidden_size, config.vocab_size)
        self.layers = nnx.List([Layer(config, place) for place in range(config.num_hidden_layers)])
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
        window: Window = WHOLE,
        hints: Float[Array, "B N H"] | float = 0.0,
    ) -> Reading:
        """Runs every layer over `block`, with `hints` added to its embeddings.

        Tap i is the residual stream after i layers. As in transformers, the last has the final norm.
        """
        rotate = self.config.rotation(block.positions)
        streams, entries = [self.model.embed_tokens.lookup(block.tokens) + hints], []
        for layer, cached in zip(self.model.layers, cache.layers, strict=True):
            stream, fresh = layer(streams[-1], *window.narrow(cached, block), rotate)
            streams.append(stream)
            entries.append(fresh)
        streams[-1] = self.model.norm(streams[-1])
        features = jnp.concatenate([streams[0][..., :0], *(streams[tap] for tap in taps)], axis=-1)
        return Reading(streams[-1], features, tuple(entries))

    def logits(self, hidden: Float[Array, "B N H"]) -> Float[Array, "B N V"]:
        return (self.lm_head or self.model.embed_tokens)(hidden)
