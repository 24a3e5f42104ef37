"""The log-probabilities that an answer reports, of its own tokens or of its prompt's."""

from collections.abc import Sequence
from typing import Any

import jax

from tts_jax.decoding.logprobs import Likeliest

Alternatives = list[dict[str, Any]]
"""The likeliest tokens at one position, each with its `id` and its `logprob`."""


class Scores:
    """One entry for each token so far. Those before the `first` that is wanted are None."""

    def __init__(self, alternatives: int, first: int = 0) -> None:
        self._count = alternatives
        self.logprobs: list[Any] = [None] * first
        self._likeliest: list[Any] = [None] * first

    def __len__(self) -> int:
        return len(self.logprobs)

    @property
    def likeliest(self) -> list[Any] | None:
        return self._likeliest if self._count else None

    def extend(self, logprobs: Sequence[float], likeliest: Likeliest | None) -> None:
        """`likeliest` may have more positions than `logprobs`."""
        self.logprobs += logprobs
        if self._count:
            assert likeliest is not None
            asked = jax.tree.map(lambda x: x[: len(logprobs), : self._count].tolist(), likeliest)
            self._likeliest += [
                [{"id": token, "logprob": logprob} for token, logprob in zip(*position, strict=True)]
                for position in zip(*asked, strict=True)
            ]
