"""The texts of each step, with their labels. They follow from the step's number, so a run can be resumed."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from tts_jax.distill.labels import Labels, LabelStore, padded
from tts_jax.distill.texts import Text
from tts_jax.options import DistillOptions

_MOST_HELD_OUT = 8


class Lesson(NamedTuple):
    """Texts padded on the right. A draft may be rooted from `starts` on, and `roots` sample those places."""

    tokens: Int[Array, "B T"]
    starts: Int[Array, " B"]
    lengths: Int[Array, " B"]
    roots: Int[Array, "B S"]
    labels: Labels


class Lessons:
    """`version` is that of the run's folder."""

    def __init__(
        self, corpus: Sequence[Text], store: LabelStore, options: DistillOptions, version: int
    ) -> None:
        self._corpus, self._store, self._options, self._version = corpus, store, options, version
        order = np.random.default_rng(options.seed).permutation(len(corpus))
        self._held_out, self._taught = np.split(order, [min(max(len(corpus) // 20, 1), _MOST_HELD_OUT)])

    def taught(self, step: int) -> Lesson:
        """Each text is used once before any is used again, except in a run of version 1."""
        seed, size = self._options.seed, self._options.batch_size or 1
        rng = np.random.default_rng([seed, step])
        if self._version == 1:
            return self._lesson(rng.choice(self._taught, size), rng)
        numbers = []
        for count in range(step * size, (step + 1) * size):
            epoch, place = divmod(count, len(self._taught))
            numbers.append(int(np.random.default_rng([seed, epoch, 1]).permutation(self._taught)[place]))
        return self._lesson(numbers, rng)

    def held_out(self) -> list[Lesson]:
        rng = np.random.default_rng(self._options.seed)
        return [self._lesson([int(number)], rng) for number in np.resize(self._held_out, _MOST_HELD_OUT)]

    def feature_sizes(self) -> Float[np.ndarray, " F"]:
        """Each channel's root mean square. The first position is left out, as it dwarfs the others."""
        longest = max((text.tokens for text in self._corpus), key=len)
        features = self._store.padded(longest).features[1 : len(longest)].astype(np.float32)
        return np.sqrt(np.square(features).mean(0) + 1e-12)

    def _lesson(self, numbers: Sequence[int] | np.ndarray, rng: np.random.Generator) -> Lesson:
        def row(text: Text) -> tuple[object, ...]:
            start, end = text.prompt_tokens - 1, len(text.tokens)
            tokens = padded(np.array(text.tokens), self._options.length)
            return (
                tokens,
                start,
                end,
                rng.integers(start, end, self._options.roots),
                self._store.padded(text.tokens),
            )

        return Lesson(*jax.tree.map(lambda *each: np.stack(each), *(row(self._corpus[n]) for n in numbers)))
