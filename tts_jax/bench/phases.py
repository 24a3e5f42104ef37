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
from tts_jax.decoding.state import State
from tts_jax.serving.filters import Filters
from tts_jax.serving.programs import compiler_options
from tts_jax.serving.request import Request

_ROUNDS = 8
_PADDING = 64


class Phases(NamedTuple):
    """Seconds for the parts of one round, and for one update. `draft` includes the commit."""

    draft: float
    target: float
    rule: float
    update: float


def measure(engine: Engine, requests: Sequence[Request], adapted: bool) -> Phases:
    """On the first rounds of these requests, in the shape that the planner starts from."""
    learner, shape = engine.decoder.learner if adapted else None, engine.pair.menu(len(requests)).shapes[0]
    decoder, weights = dataclasses.replace(engine.decoder, shape=shape, learner=learner), engine.weights
    state = after_prefill(engine, decoder, requests, capacity=max(each.reach for each in requests))

    update = 0.0
    if adapted:
        adapter_after = jax.jit(
            lambda *given: decoder.update(*given)[0].adapter, compiler_options=compiler_options()
        )
        taught, rounds = decoder.rounds(weights, state)
        update = median_seconds(adapter_after, weights, taught, rounds.examples, repeats=3)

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


def after_prefill(engine: Engine, decoder: Decoder, requests: Sequence[Request], capacity: int) -> State:
    """The state in which the pure functions start on these requests."""
    seats = engine.scheduler.device.seats(requests, Filters.covering(requests))
    # Prompts of about one length then share their program.
    width = -(-max(len(each.tokens) for each in requests) // _PADDING) * _PADDING
    tokens = np.stack([np.pad(each.tokens, (0, width - len(each.tokens))) for each in requests])
    keys = jax.random.wrap_key_data(jax.numpy.asarray(seats.key_data))
    assert seats.sampling is not None
    return decoder.init(engine.weights, keys, tokens, seats.prompt_lengths, seats.sampling, capacity=capacity)


@functools.cache
def _donating(method: Any) -> Any:
    return jax.jit(
        method, static_argnames="self", donate_argnames="state", compiler_options=compiler_options()
    )
