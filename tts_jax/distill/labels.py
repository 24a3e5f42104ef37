"""What the target makes of each token of a text. It is kept, since it costs more than training on it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tts_jax.adapt.losses import Summary
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache, Entries
from tts_jax.models.language_model import LanguageModel
from tts_jax.models.network import Tensors


class Labels(NamedTuple):
    """The target's features at some tokens, in its own dtype, and its distribution after each."""

    features: Float[Array, "... F"]
    target: Summary


@dataclasses.dataclass(frozen=True)
class Teacher:
    """The target, tapped where a drafter reads it."""

    model: LanguageModel
    taps: tuple[int, ...]

    @functools.partial(jax.jit, static_argnums=0)
    def read(self, tensors: Tensors, tokens: Int[Array, "B T"], lengths: Int[Array, " B"]) -> Labels:
        cache = self.model.empty_cache(tensors, len(tokens), 1)
        return self._label(tensors, Block.from_text(tokens, cache, lengths), cache)[0]

    @functools.partial(jax.jit, static_argnums=0, donate_argnames="cache")
    def advance(
        self, tensors: Tensors, cache: Cache, tokens: Int[Array, " B"], positions: Int[Array, " B"]
    ) -> tuple[Cache, Labels]:
        """Reads one token in each row, forgetting what was there or later. A row at position -1 is idle."""
        cache, counts = cache.rewind(positions, cache.recurrences), jnp.int32(positions >= 0)
        labels, entries = self._label(tensors, Block.from_text(tokens[:, None], cache, counts), cache)
        return cache.append(entries, counts), jax.tree.map(lambda x: x[:, 0], labels)

    def _label(self, tensors: Tensors, block: Block, cache: Cache) -> tuple[Labels, Entries]:
        module = self.model.bind(tensors)
        reading = module.read(block, cache, self.taps)
        features = reading.features.astype(tensors["model.norm.weight"].dtype)
        return Labels(features, Summary.of(module.logits(reading.hidden))), reading.entries


class LabelStore:
    """Keeps up to `room` bytes in the host's memory. The target reads other texts at each use."""

    def __init__(self, teacher: Teacher, tensors: Tensors, length: int, room: float) -> None:
        self._teacher, self._tensors, self._length, self._room = teacher, tensors, length, room
        self._kept: dict[tuple[int, ...], Labels] = {}

    def keep(self, tokens: Sequence[int], labels: Labels) -> None:
        size = sum(x.nbytes for x in jax.tree.leaves(labels))
        if size <= self._room and tuple(tokens) not in self._kept:
            self._kept[tuple(tokens)], self._room = labels, self._room - size

    def padded(self, tokens: Sequence[int]) -> Labels:
        """A text's labels, and zeros up to the length of all texts."""
        if (labels := self._kept.get(tuple(tokens))) is None:
            row = padded(np.array(tokens, np.int32), self._length)[None]
            read = self._teacher.read(self._tensors, row, np.array([len(tokens)], np.int32))
            labels = jax.tree.map(lambda x: x[0, : len(tokens)].copy(), jax.device_get(read))
            self.keep(tokens, labels)
        return jax.tree.map(lambda x: padded(x, self._length), labels)


def padded(values: np.ndarray, length: int) -> np.ndarray:
    return np.concatenate([values, np.zeros((length - len(values), *values.shape[1:]), values.dtype)])
