"""The multi-token prediction head inside a Qwen3.5 checkpoint: one more layer of the target's own kind."""

import dataclasses
import functools
from typing import Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tts_jax.drafters.network import DraftNetwork
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache, Entries
from tts_jax.models.config import ModelConfig
from tts_jax.models.layers import Embedding, Head, Linear
from tts_jax.models.stacks import stacked
from tts_jax.models.transformer import Layer, run_layers, stream_norm


class Mtp(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.config, size = config, config.hidden_size
        self.embed_tokens, self.lm_head = Embedding(size, config.vocab_size), Head(size, config.vocab_size)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = stream_norm(config), stream_norm(config)
        self.fc = Linear(2 * size, size)
        self.layers = stacked(functools.partial(Layer, config), config.layer_specs)
        self.norm = stream_norm(config)

    def from_features(self, features: Float[Array, "B N H"]) -> Float[Array, "B N H"]:
        return features

    from_output = from_features

    def step(
        self, hidden: Float[Array, "B N H"], block: Block, cache: Cache, earlier: Entries | None = None
    ) -> tuple[Float[Array, "B N H"], Entries]:
        embedded = self.pre_fc_norm_embedding(self.embed_tokens.lookup(block.tokens))
        stream = self.fc(block.zero_padding(jnp.concatenate([embedded, self.pre_fc_norm_hidden(hidden)], -1)))
        reading = run_layers(self.config, self.layers, self.norm, stream, block, cache, earlier=earlier)
        return reading.hidden, reading.entries

    def logits(self, output: Float[Array, "B N H"]) -> Float[Array, "B N V"]:
        return self.lm_head(output)


@dataclasses.dataclass(frozen=True)
class MtpModel(DraftNetwork[Mtp]):
    stored_prefix = "mtp."

    @classmethod
    def of(cls, target: ModelConfig) -> Self:
        return cls(target.model_copy(update={"num_hidden_layers": 1, "recurrent_layers": ()}))

    def build(self) -> Mtp:
        return Mtp(self.config)

    def taps(self, target_layers: int) -> tuple[int, ...]:
        return (target_layers,)

    @property
    def borrowable(self) -> frozenset[str]:
        return frozenset({"embed_tokens.weight", "lm_head.weight"})

    def own_name(self, stored: str) -> str | None:
        return stored.removeprefix(self.stored_prefix) if stored.startswith(self.stored_prefix) else None
