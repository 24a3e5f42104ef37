"""A causal language model, as a target or as a drafter."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from tts_jax.errors import InputError
from tts_jax.models.block import Block
from tts_jax.models.config_file import read_config
from tts_jax.models.network import Network, Tensors
from tts_jax.models.transformer import Transformer


@dataclasses.dataclass(frozen=True)
class LanguageModel(Network[Transformer]):
    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Builds the model that the contents of a `config.json` describe."""
        return cls(read_config(config))

    def logits(self, tensors: Tensors, tokens: Int[ArrayLike, "B N"]) -> Float[Array, "B N V"]:
        """The forward pass, jitted and differentiable: the float32 logits after each token of each row.

        Rows may be padded on the right with any id of the vocabulary. From any other id on, logits are NaN.
        """
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise InputError(
                f"tokens must be integers of shape [rows, length], not {tokens.dtype} of shape {tokens.shape}"
            )
        return _logits(self, tensors, tokens.astype(jnp.int32))

    def build(self) -> Transformer:
        return Transformer(self.config)

    def own_name(self, stored: str) -> str | None:
        if stored.startswith(self.config.family.other_networks):
            return None
        return super().own_name(stored.replace("model.language_model.", "model."))


@functools.partial(jax.jit, static_argnames="model")
def _logits(model: LanguageModel, tensors: Tensors, tokens: Int[Array, "B N"]) -> Float[Array, "B N V"]:
    module, cache = model.bind(tensors), model.empty_cache(tensors, len(tokens), 1)
    known = ((tokens >= 0) & (tokens < model.config.vocab_size)).cumprod(-1).astype(bool)
    hidden = module.read(Block.from_text(jnp.where(known, tokens, 0), cache), cache).hidden
    return jnp.where(known[..., None], module.logits(hidden), jnp.nan)
