"""Where a round's time goes. Decoding runs it as one program, so here its parts are compiled apart."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tts_jax.api import Engine
from tts_jax.bench.timing import median_seconds, timed
from tts_jax.decoding.decoder import Decoder
from tts_jax.loading import buckets
from tts_jax.planning.plan import Work
from tts_jax.serving.programs import compiler_options
from tts_jax.serving.request import Request
from tts_jax.serving.worker import Worker

_ROUNDS = 8


class Phases(NamedTuple):
    """Seconds for the parts of one round, and for one update. `draft` includes the commit."""

    draft: float
    target: float
    rule: float
    update: float


def measure(engine: Engine, requests: Sequence[Request], adapted: bool) -> Phases:
    """On the first rounds of these requests, in the shape that the planner starts from."""
    menu, capacity = engine.pair.menu(len(requests)), buckets.holding(max(each.reach for each in requests))
    worker = Worker(engine.setup._replace(menu=menu), requests[0].sampling, len(requests), capacity)

    def admit() -> None:
        for row, request in enumerate(requests):
            worker.admit(row, request, adapted)

    update = 0.0
    if adapted:
        admit()
        for _ in range(menu.stride // menu.chunk):
            worker.rounds(Work(menu.shapes[0], menu.chunk, adapted), np.zeros(len(requests), bool), 0)
        update = median_seconds(worker.update, repeats=3)
    admit()

    learner = engine.decoder.learner if adapted else None
    decoder = dataclasses.replace(engine.decoder, shape=menu.shapes[0], learner=learner, stride=1)
    weights, state = engine.weights, worker.state._replace(adapter=worker.adapter)
    seconds: list[tuple[float, float, float]] = []
    while len(seconds) < 2 or (len(seconds) <= _ROUNDS and state.live.all()):
        run: Any = functools.partial(timed, lambda part, *arguments: part(decoder, *arguments))
        (state, proposal), drafting = run(_donating(Decoder.draft), weights, state)
        scores, scoring = run(Decoder.score, weights, state, proposal)
        judgement, judging = run(Decoder.judge, state, proposal, scores)
        (state, _), committing = run(_donating(Decoder.commit), weights, state, proposal, scores, judgement)
        seconds.append((drafting + committing, scoring, judging))
    draft, target, rule = np.mean(seconds[1:], axis=0).tolist()
    return Phases(draft, target, rule, update)


@functools.cache
def _donating(method: Any) -> Any:
    return jax.jit(
        method, static_argnames="self", donate_argnames="state", compiler_options=compiler_options()
    )
