"""The decoder-only transformer that every supported family shares."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tts_jax.models.attention import Attention
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache, Entries, KeyValues
from tts_jax.models.config import ModelConfig
from tts_jax.models.layers import MLP, Embedding, Linear, RMSNorm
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


class Layer(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)

    # Layers are unrolled, since a scan would copy each one's weights on every step. With `jit`
    # they are still traced only once.
    @jax.jit
    def __call__(
        self, stream: Float[Array, "B N H"], cached: KeyValues, block: Block, rotate: Rotation
    ) -> tuple[Float[Array, "B N H"], KeyValues]:
        attended, fresh = self.self_attn(self.input_layernorm(stream), cached, block, rotate)
        stream += attended
        return stream + self.mlp(self.post_attention_layernorm(stream)), fresh


class Body(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.embed_tokens = Embedding(config.hidden_size, config.vocab_size)
        self.layers = nnx.List([Layer(config) for _ in range(config.num_hidden_layers)])
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.model = Body(config)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else Linear(config.hidden_size, config.vocab_size)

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
