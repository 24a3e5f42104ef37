"""Scores the trees of a real run, so that rules are compared on the very same drafts."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tts_jax import verify
from tts_jax.api import Engine
from tts_jax.bench.phases import after_prefill
from tts_jax.core.tree import Tree
from tts_jax.drafters.base import Shape
from tts_jax.jobs.prompts import Record
from tts_jax.options import GenerationOptions
from tts_jax.verify.greedy_block import Modifications

Round = tuple[Tree, Float[Array, "N V"], Float[Array, "N V"]]
Score = Callable[[Round, Modifications], Float[Array, " R"]]
"""Takes a round and what `gbv` remembers before it."""


def of_drafts(whole: Round, drafts: Int[Array, " K"]) -> Round:
    """The round that these of its drafts, in this order, would have made alone."""
    tree, draft_probs, target_probs = whole
    assert tree.routes is not None
    routes = tree.routes[drafts]
    return verify.from_arrays(tree.tokens[routes[:, 1:]], draft_probs[routes[:, :-1]], target_probs[routes])


class _Memory(NamedTuple):
    gbv: Modifications
    scores: Float[Array, " R"]


@dataclasses.dataclass(frozen=True)
class _Recorder(verify.RuleWithMemory):
    """Continues the text by `gbv` on the first draft, since no other rule depends on the rounds before."""

    score: Score
    count: int

    def blank(self, length: int) -> _Memory:
        return _Memory(verify.gbv.blank(length), jnp.zeros(self.count))

    def __call__(
        self,
        key: PRNGKeyArray,
        tree: Tree,
        draft_probs: Float[Array, "N V"],
        target_probs: Float[Array, "N V"],
        memory: _Memory,
    ) -> tuple[verify.Verdict, _Memory]:
        assert tree.routes is not None
        whole = (tree, draft_probs, target_probs)
        verdict, remembered = verify.gbv(key, *of_drafts(whole, jnp.arange(1)), memory.gbv)
        verdict = verdict._replace(node=tree.routes[0, verdict.node])
        return verdict, _Memory(remembered, self.score(whole, memory.gbv))


def record(
    engine: Engine,
    records: Sequence[Record],
    options: GenerationOptions,
    shape: Shape,
    score: Score,
    count: int,
) -> Iterator[Float[np.ndarray, "rounds R"]]:
    """The `count` scores of every round but the last, for each prompt."""
    decoder = dataclasses.replace(
        engine.decoder, rule=_Recorder(score, count), learner=None, shape=shape, stride=1
    )
    step = jax.jit(lambda weights, state: decoder.step(weights, state)[0], donate_argnums=1)
    requests = engine.prepare(records, options)
    capacity = max(each.reach for each in requests) + shape.nodes
    for request in requests:
        state = after_prefill(engine, decoder, [request], capacity)
        scores = []
        while (state := step(engine.weights, state)).live[0]:
            scores.append(np.array(state.rule.scores[0]))
        yield np.reshape(scores, (-1, count))
