"""The cost of a plain step, a round and an update, on random weights at real shapes."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from tts_jax import hardware
from tts_jax.adapt.learner import Learner
from tts_jax.bench import shapes
from tts_jax.drafters.base import Weights
from tts_jax.drafters.model import ModelDrafter
from tts_jax.engine.compose import decoder
from tts_jax.engine.decoder import Decoder
from tts_jax.engine.state import State, Status
from tts_jax.models.language_model import LanguageModel
from tts_jax.sampling import Sampling

QWEN3_8B, QWEN3_600M = map(LanguageModel.from_config, (shapes.QWEN3_8B, shapes.QWEN3_600M))
QWEN3_SAMPLING = Sampling(temperature=0.6, top_k=20, top_p=0.95).shortlisted()


def measure(
    target: LanguageModel,
    drafter: LanguageModel,
    *,
    context: int,
    drafts: int,
    draft_length: int,
    stride: int,
    repeats: int,
) -> Iterator[dict[str, Any]]:
    """Median times at batch 1, in bfloat16. Random weights say nothing about acceptance."""
    sizes = {"the target": 2 * target.parameter_count, "the drafter": 2 * drafter.parameter_count}
    hardware.require_memory(sizes, "use a larger device")
    weights = Weights(*(m.random_tensors(jax.random.key(0), jnp.bfloat16) for m in (target, drafter)))
    frozen = decoder(target, ModelDrafter(drafter), drafts=drafts, draft_length=draft_length, stride=stride)
    adapting = dataclasses.replace(frozen, learner=Learner())

    def seconds_per_step(timed: Decoder) -> float:
        start = jax.jit(lambda weights: _half_full(timed, weights, context))(weights)
        step = jax.jit(lambda weights, state: timed.step(weights, state)[0], donate_argnums=1)
        return _median_seconds(lambda state: step(weights, state), start, repeats)

    plain = seconds_per_step(decoder(target, stride=stride)) / stride
    period = seconds_per_step(frozen)
    costs = {
        "plain step": plain,
        f"round (K {drafts}, L {draft_length})": period / stride,
        f"update (what it adds to {stride} rounds)": seconds_per_step(adapting) - period,
    }
    for name, seconds in costs.items():
        yield {"work": name, "ms": 1e3 * seconds, "plain steps": seconds / plain}


def _half_full(timed: Decoder, weights: Weights, capacity: int) -> State:
    """A running row that has skipped prefill: attention costs the same whatever the cache holds."""
    state = timed.empty(weights, jax.random.split(jax.random.key(0), 1), QWEN3_SAMPLING, capacity)
    lengths = jnp.full(1, capacity // 2, jnp.int32)
    if state.drafter is not None:
        state = state._replace(
            drafter=state.drafter._replace(cache=state.drafter.cache._replace(lengths=lengths))
        )
    return state._replace(
        status=jnp.full(1, Status.RUNNING, jnp.int32),
        transcript=state.transcript._replace(lengths=lengths, prompt_lengths=lengths),
        cache=state.cache._replace(lengths=lengths - 1),
    )


def _median_seconds(step: Callable[[State], State], state: State, repeats: int) -> float:
    """The first call compiles, and is not counted."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        state = jax.block_until_ready(step(state))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
