"""One answer to generate, with every setting decided."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt32

from tts_jax.runtime import defaults
from tts_jax.sampling import Sampling
from tts_jax.text.prompts import Record
from tts_jax.tree import NO_TOKEN


class Request(NamedTuple):
    """`place` is the prompt's position in its call or file, and `sample` counts its answers."""

    record: Record
    place: int
    tokens: Sequence[int]
    seed: int
    sampling: Mapping[str, float]
    max_tokens: int
    end_tokens: Sequence[int]
    stop: Sequence[str]
    logprobs: bool
    settings: Mapping[str, Any]
    sample: int = 0

    @property
    def key_data(self) -> UInt32[np.ndarray, " 2"]:
        return np.random.SeedSequence(self.seed, spawn_key=(self.place, self.sample)).generate_state(2)


def stack_sampling(requests: Sequence[Request]) -> Sampling:
    """The settings of a batch. A filter that no row uses is left out, and so costs nothing."""
    columns: dict[str, Any] = {
        name: np.array(
            [request.sampling[name] for request in requests], np.int32 if name == "top_k" else np.float32
        )
        for name, off in defaults.SAMPLING.items()
        if name == "temperature" or any(request.sampling[name] != off for request in requests)
    }
    width = max(8, *(len(request.end_tokens) for request in requests))
    ends = [[*request.end_tokens, *[NO_TOKEN] * width][:width] for request in requests]
    return Sampling(
        max_tokens=np.array([request.max_tokens for request in requests], np.int32),
        end_tokens=np.array(ends, np.int32),
        **columns,
    ).shortlisted()
