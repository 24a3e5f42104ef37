"""From logits to the distribution that is sampled, for the target and the drafter alike."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt32

from tts_jax import ops
from tts_jax.core.transcript import Transcript
from tts_jax.core.tree import NO_TOKEN

# Past this, finding a token in a shortlist costs what working on the vocabulary does.
_LONGEST_SHORTLIST = 512
# It divides most vocabularies, which then need no padded copy.
_BLOCK = 128
_LISTS = ("end_tokens", "suppressed", "biased_tokens", "biases")
_INTEGERS = ("end_tokens", "suppressed", "biased_tokens", "top_k", "max_tokens")


@jax.tree_util.register_static
class _Static(int):
    """A number that is part of the compiled program."""


class Distribution(NamedTuple):
    """Probabilities of the listed tokens or, with no list, of the whole vocabulary in order."""

    probs: Float[Array, "... M"]
    tokens: Int[Array, "... M"] | None = None

    def tokens_at(self, columns: Int[Array, "... C"]) -> Int[Array, "... C"]:
        return columns if self.tokens is None else jnp.take_along_axis(self.tokens, columns, -1, mode="clip")


class Sampling(NamedTuple):
    """How each row samples and when it ends. A field holds one value, or one per row.

    Values are data, so changing them compiles nothing. A field left as None is left out of the
    compiled program altogether.

    Attributes:
        temperature: 0 is greedy.
        top_k: Keeps the k most likely tokens; 0 is off.
        top_p: Keeps the fewest most likely tokens that hold this much probability; 1 is off.
        min_p: Keeps tokens at least this fraction as likely as the best; 0 is off.
        repetition_penalty: Scales the logits of tokens in the prompt or output; 1 is off.
        presence_penalty: Is subtracted from the logits of tokens in the output; 0 is off.
        max_tokens: The most tokens to generate.
        end_tokens: Ids that end the text, shaped [E] or [B, E] and padded with -1.
        shortlist: Set by `shortlisted`.
        suppressed: Ids that are never generated, shaped as `end_tokens` are.
        coupled: Whether `verify.coupled` takes the place of the decoder's rule.
        frequency_penalty: Is subtracted for each time that a token is in the output; 0 is off.
        biased_tokens: Ids whose logits are shifted, shaped as `end_tokens` are.
        biases: What is added to the logit of each.
        lists_likeliest: Whether `Decoder.rounds` reports the likeliest tokens at each position.
    """

    temperature: ArrayLike = 1.0
    top_k: ArrayLike | None = None
    top_p: ArrayLike | None = None
    min_p: ArrayLike | None = None
    repetition_penalty: ArrayLike | None = None
    presence_penalty: ArrayLike | None = None
    max_tokens: ArrayLike = 2**30
    end_tokens: ArrayLike = NO_TOKEN
    shortlist: _Static | None = None
    suppressed: ArrayLike | None = None
    coupled: ArrayLike | None = None
    frequency_penalty: ArrayLike | None = None
    biased_tokens: ArrayLike | None = None
    biases: ArrayLike | None = None
    lists_likeliest: ArrayLike | None = None

    @property
    def is_greedy(self) -> Array:
        return jnp.equal(self.temperature, 0)

    @property
    def is_matched(self) -> Array:
        """Whether the target draws with no regard to the drafts, which should then be the likeliest."""
        return self.is_greedy if self.coupled is None else self.is_greedy | jnp.asarray(self.coupled, bool)

    def shortlisted(self) -> Self:
        """The same settings, compiled to work on the tokens that top-k keeps, if every row sets it.

        Call it last, and outside `jit`. The list has room for as many ties at the cut as it keeps tokens.
        """
        top_k = np.asarray(0 if self.top_k is None else self.top_k)
        return self._replace(shortlist=None).among_likeliest(shortlist_for(top_k.max()) * (top_k.min() > 0))

    def among_likeliest(self, count: int) -> Self:
        """Rules out all but so many tokens, unless that is 0 or top-k has a shortlist already."""
        return self._replace(shortlist=_Static(count)) if count and self.shortlist is None else self

    def per_row(self, batch: int) -> Self:
        """The same settings as arrays with a leading axis of rows."""

        def spread(name: str, value: ArrayLike) -> Array:
            array = jnp.asarray(value, jnp.int32 if name in _INTEGERS else jnp.float32)
            width = jnp.atleast_1d(array).shape[-1:] if name in _LISTS else ()
            return jnp.broadcast_to(array, (batch, *width))

        fields = self._replace(shortlist=None)._asdict().items()
        arrays: dict[str, Any] = {name: spread(name, v) for name, v in fields if v is not None}
        return self._replace(**arrays)


def shortlist_for(top_k: int) -> int:
    """The length of list that has room for what `top_k` keeps, or 0 if the whole vocabulary is better."""
    width = max(64, 2 << (int(top_k) - 1).bit_length())
    return width if top_k > 0 and width <= _LONGEST_SHORTLIST else 0


def probabilities(
    logits: Float[Array, "B N V"], sampling: Sampling, transcript: Transcript, drafted: Int[Array, "B N M"]
) -> Distribution:
    """Applies biases, penalties, temperature, top-k, top-p and min-p, in the order of transformers.

    `drafted` lists the tokens between the transcript and each node, padded with `NO_TOKEN`.
    """
    logits = logits.astype(jnp.float32)
    if (is_biased := _any_is_on(sampling, biases=0)) is not None:
        logits = ops.when(is_biased, lambda x: _bias(x, sampling), logits)
    penalises = _any_is_on(sampling, repetition_penalty=1, presence_penalty=0, frequency_penalty=0)
    if penalises is not None:
        logits = ops.when(penalises, lambda x: _penalise(x, sampling, transcript, drafted), logits)
    if sampling.suppressed is not None:
        suppressed = jax.vmap(_tally, (None, 0))(jnp.zeros(logits.shape[-1]), sampling.suppressed)
        logits = jnp.where(suppressed[:, None] > 0, -jnp.inf, logits)
    if sampling.shortlist is None or sampling.shortlist >= logits.shape[-1]:
        return Distribution(_filter(logits, sampling, descending=False))
    logits, tokens = ops.largest(logits, sampling.shortlist)
    return Distribution(_filter(logits, sampling, descending=True), tokens)


def sample(key: PRNGKeyArray, mass: Float[Array, " V"]) -> Int[Array, ""]:
    """Draws an index in proportion to `mass`, and never one whose mass is not above zero.

    It draws a block and then an index within it, which takes far fewer random numbers than V.
    """
    side = min(math.isqrt(mass.size), _BLOCK)
    blocks = jnp.pad(jnp.where(mass > 0, mass, 0), (0, -mass.size % side)).reshape(-1, side)
    index_noise, block_noise = jnp.split(jax.random.gumbel(key, (side + len(blocks),)), [side])
    block = jnp.argmax(jnp.log(blocks.sum(-1)) + block_noise)
    return block * side + jnp.argmax(jnp.log(blocks[block]) + index_noise)


def _filter(logits: Float[Array, "B N V"], sampling: Sampling, descending: bool) -> Float[Array, "B N V"]:
    probs = ops.softmax(logits, jnp.asarray(sampling.temperature)[:, None])
    if (truncates := _any_is_on(sampling, top_k=0, top_p=1, min_p=0)) is None:
        return probs
    truncate = jax.vmap(jax.vmap(functools.partial(_truncate, descending=descending), (0, 0, None)))
    return ops.when(truncates, lambda mass: truncate(mass, logits, sampling), probs)


def _any_is_on(sampling: Sampling, **off: float) -> Bool[Array, ""] | None:
    """In any row. None if all of these fields are left out."""
    given = {name: values for name in off if (values := getattr(sampling, name)) is not None}
    return jnp.stack([jnp.any(x != off[name]) for name, x in given.items()]).any() if given else None


def _tally(totals: Float[Array, " V"], tokens: Any, amounts: Any = 1.0) -> Float[Array, " V"]:
    return totals.at[tokens].add(amounts, mode="drop", wrap_negative_indices=False)


def _truncate(
    mass: Float[Array, " V"], logits: Float[Array, " V"], sampling: Sampling, descending: bool
) -> Float[Array, " V"]:
    """Each filter keeps the tokens that are tied with its last one."""
    # A high temperature can round the masses of different logits to one value, so logits decide.
    if sampling.top_k is not None:
        top_k = jnp.asarray(sampling.top_k)
        cut = (
            logits.at[top_k - 1].get(mode="clip") if descending else _search_cut(logits, 1, top_k, top_k > 0)
        )
        mass = jnp.where((top_k > 0) & (logits < cut), 0, mass)
    if sampling.top_p is not None:
        top_p = jnp.asarray(sampling.top_p)
        if descending:
            running = mass.cumsum()
            cut = jnp.where(running >= top_p * running[-1], logits, -jnp.inf).max()
        else:
            cut = _search_cut(logits, mass, top_p * mass.sum(), top_p < 1)
        mass = jnp.where((top_p < 1) & (logits < cut), 0, mass)
    if sampling.min_p is not None:
        mass = jnp.where(mass >= sampling.min_p * mass.max(), mass, 0)
    return mass / mass.sum()


@jax.vmap
def _bias(logits: Float[Array, "N V"], sampling: Sampling) -> Float[Array, "N V"]:
    return logits + _tally(jnp.zeros(logits.shape[-1]), sampling.biased_tokens, sampling.biases)


@jax.vmap
def _penalise(
    logits: Float[Array, "N V"], sampling: Sampling, transcript: Transcript, drafted: Int[Array, "N M"]
) -> Float[Array, "N V"]:
    def counts_since(start: ArrayLike) -> Float[Array, "N V"]:
        slots = jnp.arange(transcript.capacity)
        tokens = jnp.where((slots >= start) & (slots < transcript.lengths), transcript.tokens, NO_TOKEN)
        return jax.vmap(_tally, (None, 0))(_tally(jnp.zeros(logits.shape[-1]), tokens), drafted)

    if (penalty := sampling.repetition_penalty) is not None:
        penalised = jnp.where(logits < 0, logits * penalty, logits / penalty)
        logits = jnp.where(counts_since(0) > 0, penalised, logits)
    in_output = counts_since(transcript.prompt_lengths)
    if (penalty := sampling.presence_penalty) is not None:
        logits = jnp.where(in_output > 0, logits - penalty, logits)
    if (penalty := sampling.frequency_penalty) is not None:
        logits -= in_output * penalty
    return logits


def _search_cut(
    logits: Float[Array, " V"], worth: Float[ArrayLike, " #V"], budget: Array, needed: Bool[Array, ""]
) -> Float[Array, ""]:
    """The highest cut at which the logits that are kept have `budget` of worth, and more than none.

    It needs no sort, since the bits of a float can be searched as a number.
    """

    def as_float(rank: UInt32[Array, "..."]) -> Float[Array, "..."]:
        sign = jnp.uint32(2**31)
        return jax.lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)

    def keeps_enough(ranks: UInt32[Array, " G"]) -> Bool[Array, " G"]:
        kept = jnp.where(logits >= as_float(ranks)[:, None], worth, 0).sum(-1)
        return (kept >= budget) & (kept > 0)

    # Where no cut keeps enough, the result is NaN, and no logit is below that.
    return as_float(ops.last_true(keeps_enough, bits=32, work=logits.size, needed=needed))
