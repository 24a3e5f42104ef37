"""Plain decoding, as the drafter that proposes nothing."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from tts_jax.core.transcript import Transcript
from tts_jax.core.tree import Tree
from tts_jax.drafters.base import Drafter, DraftRequest, Observation, Proposal, Weights


@dataclasses.dataclass(frozen=True)
class NoDrafter(Drafter):
    """A `listener` goes on observing, since it could not catch up on features that were not kept."""

    listener: Drafter | None = None

    @property
    def taps(self) -> tuple[int, ...]:
        return self.listener.taps if self.listener else ()

    def observe(self, weights: Weights, state: Any, transcript: Transcript, seen: Observation) -> Any:
        return self.listener.observe(weights, state, transcript, seen) if self.listener else state

    def propose(
        self, weights: Weights, state: Any, transcript: Transcript, request: DraftRequest
    ) -> tuple[Any, Proposal]:
        root = transcript.last_token()[:, None]
        tree = Tree(root, jnp.zeros_like(root), jnp.ones_like(root, bool), routes=None, depth=0)
        return state, Proposal(tree)
