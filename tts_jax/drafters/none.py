"""Plain decoding, as the drafter that proposes nothing."""

import dataclasses

import jax.numpy as jnp

from tts_jax.drafters.base import Drafter, Order, Proposal, Weights
from tts_jax.transcript import Transcript
from tts_jax.tree import Tree


@dataclasses.dataclass(frozen=True)
class NoDrafter(Drafter):
    def propose(
        self, weights: Weights, state: None, transcript: Transcript, order: Order
    ) -> tuple[None, Proposal]:
        root = transcript.last_token()[:, None]
        tree = Tree(root, jnp.zeros_like(root), jnp.ones_like(root, bool), routes=None, depth=0)
        return state, Proposal(tree)
