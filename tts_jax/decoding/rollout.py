"""Prompts to finished answers in one jittable call."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from tts_jax.adapt.learner import Adapter
from tts_jax.core.rows import append_rows
from tts_jax.core.sampling import Sampling
from tts_jax.decoding.decoder import Decoder
from tts_jax.decoding.state import RoundInfo, State
from tts_jax.drafters.base import Weights


class Rollout(NamedTuple):
    """Answers without their prompts, padded on the right with zeros.

    Attributes:
        tokens: The generated tokens, an end token included.
        mask: True at generated tokens.
        logprobs: The target's, before temperature, filters and penalties.
        status: Why each row ended. Check it for `Status.FAILED`.
        rounds: The rounds that each row took.
        adapter: What the drafter learned, to pass to the next rollout.
    """

    tokens: Int[Array, "B max_tokens"]
    mask: Bool[Array, "B max_tokens"]
    logprobs: Float[Array, "B max_tokens"]
    status: Int[Array, " B"]
    rounds: Int[Array, " B"]
    adapter: Adapter | None


class _Tally(NamedTuple):
    logprobs: Float[Array, "B max_tokens"]
    lengths: Int[Array, " B"]
    rounds: Int[Array, " B"]


def rollout(
    decoder: Decoder,
    weights: Weights,
    key: PRNGKeyArray,
    tokens: Int[ArrayLike, "B P"],
    lengths: Int[ArrayLike, " B"],
    sampling: Sampling,
    *,
    max_tokens: int,
    adapter: Adapter | None = None,
) -> Rollout:
    """Generates until every row has ended. Under an outer `jit`, `decoder` and `max_tokens` are static.

    The other arguments are those of `Decoder.init`. `sampling.max_tokens` can end a row sooner.
    """
    width = jnp.asarray(tokens).shape[1]
    sampling = sampling._replace(max_tokens=jnp.minimum(jnp.asarray(sampling.max_tokens), max_tokens))
    state = decoder.init(
        weights, key, tokens, lengths, sampling, capacity=width + max_tokens, adapter=adapter
    )
    return _finish(decoder, weights, state, max_tokens)


@functools.partial(jax.jit, static_argnames=("decoder", "max_tokens"))
def _finish(decoder: Decoder, weights: Weights, state: State, max_tokens: int) -> Rollout:
    def count(tally: _Tally, info: RoundInfo) -> tuple[_Tally, None]:
        logprobs = append_rows(tally.logprobs, tally.lengths, info.logprobs, info.counts)
        return _Tally(logprobs, tally.lengths + info.counts, tally.rounds + (info.counts > 0)), None

    def step(carry: tuple[State, _Tally]) -> tuple[State, _Tally]:
        state, info = decoder.step(weights, carry[0])
        return state, jax.lax.scan(count, carry[1], info.rounds)[0]

    zeros = jnp.zeros_like(state.status)
    tally = _Tally(jnp.zeros((len(zeros), max_tokens)), zeros, zeros)
    state, tally = jax.lax.while_loop(lambda carry: carry[0].live.any(), step, (state, tally))

    mask = jnp.arange(max_tokens) < tally.lengths[:, None]
    generated = state.transcript.window(state.transcript.prompt_lengths, max_tokens)
    return Rollout(
        jnp.where(mask, generated, 0), mask, tally.logprobs, state.status, tally.rounds, state.adapter
    )
