"""The target's own log-probabilities: of given tokens, and of the likeliest."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tts_jax import ops
from tts_jax.core.tree import NO_TOKEN
from tts_jax.models.transformer import Transformer
from tts_jax.options import MAX_TOP_LOGPROBS

# The logits of so many positions are held at once.
_POSITIONS = 128


class Likeliest(NamedTuple):
    """In descending order."""

    tokens: Int[Array, "... C"]
    logprobs: Float[Array, "... C"]

    @classmethod
    def of(cls, logits: Float[Array, "... V"], normalisers: Float[Array, "..."]) -> Self:
        best, tokens = ops.largest(logits, MAX_TOP_LOGPROBS)
        return cls(tokens, best - normalisers[..., None])

    @classmethod
    def blank(cls, positions: tuple[int, ...], vocabulary: int) -> Self:
        shape = (*positions, min(MAX_TOP_LOGPROBS, vocabulary))
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape))


def of_tokens(
    model: Transformer, hidden: Float[Array, "W H"], tokens: Int[Array, " W"]
) -> tuple[Float[Array, " W"], Likeliest]:
    """Each token follows its hidden state. A position with `NO_TOKEN` is skipped, and its result is void."""

    def of_piece(piece: tuple[Array, Array]) -> tuple[Array, Likeliest]:
        hidden, tokens = piece
        logits = model.logits(jnp.where(tokens[:, None] == NO_TOKEN, 0, hidden)[None])[0]
        normalisers = ops.logsumexp(logits)
        return logits[jnp.arange(len(tokens)), tokens] - normalisers, Likeliest.of(logits, normalisers)

    count, size = len(tokens), min(len(tokens), _POSITIONS)
    padding = math.ceil(count / size) * size - count
    hidden = jnp.pad(hidden, ((0, padding), (0, 0))).reshape(-1, size, hidden.shape[-1])
    tokens = jnp.pad(tokens, (0, padding), constant_values=NO_TOKEN).reshape(-1, size)
    results = jax.lax.map(of_piece, (hidden, tokens))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)
