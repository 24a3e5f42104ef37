"""The tokens that each row has committed."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from tts_jax.core.rows import append_rows


class Transcript(NamedTuple):
    """The prompt and the output so far, left-aligned in a buffer of the cache's size."""

    tokens: Int[Array, "B T"]
    lengths: Int[Array, " B"]
    prompt_lengths: Int[Array, " B"]

    @classmethod
    def empty(cls, batch: int, capacity: int) -> Self:
        lengths = jnp.zeros(batch, jnp.int32)
        return cls(jnp.zeros((batch, capacity), jnp.int32), lengths, lengths)

    @property
    def capacity(self) -> int:
        return self.tokens.shape[-1]

    def window(self, start: Int[Array, " B"], width: int) -> Int[Array, "B W"]:
        return jnp.take_along_axis(self.tokens, start[:, None] + jnp.arange(width), 1, mode="clip")

    def last_token(self) -> Int[Array, " B"]:
        return self.window(self.lengths - 1, 1)[:, 0]

    def append(self, tokens: Int[Array, "B W"], counts: Int[Array, " B"]) -> Self:
        tokens = append_rows(self.tokens, self.lengths, tokens, counts)
        return self._replace(tokens=tokens, lengths=self.lengths + counts)
