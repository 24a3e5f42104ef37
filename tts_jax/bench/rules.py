"""What each verification rule accepts, and how long it takes."""

import functools
import statistics
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from tts_jax import verify
from tts_jax.api import Engine
from tts_jax.bench import recorded
from tts_jax.bench.published import published
from tts_jax.bench.timing import Rows, timed
from tts_jax.drafters.base import Shape
from tts_jax.options import GenerationOptions
from tts_jax.sampling import Distribution, largest
from tts_jax.text.prompts import Record
from tts_jax.tree import Tree, first_copies
from tts_jax.verify.greedy_block import Modifications
from tts_jax.verify.shortlist import on_shortlists

_ONE_DRAFT = ("plain", "token, one draft", "spectr-gbv, one draft", "gbv")
_ALL_DRAFTS = {
    name: getattr(verify, name.replace("-", "_")) for name in ("token", "spectr", "spectr-gbv", "balanced")
}
_NAMES = (*_ONE_DRAFT, *_ALL_DRAFTS, "as published (inexact, unmodified)")
_RESAMPLES = 10_000


def compare(
    engine: Engine, records: Sequence[Record], options: GenerationOptions, drafts: int, length: int
) -> Rows:
    """Each rule's expected tokens per round on the same trees, with 95% intervals paired over prompts."""
    shape = Shape(drafts, length, drafts * length)
    scores = list(recorded.record(engine, records, options, shape, _expected_tokens, len(_NAMES)))
    totals, rounds = np.array([each.sum(0) for each in scores]), sum(map(len, scores))
    resampled = np.random.default_rng(0).choice(totals, (_RESAMPLES, len(totals))).sum(1)
    ours = _NAMES.index("spectr-gbv")
    for column, name in enumerate(_NAMES):
        low, high = np.percentile(resampled[:, ours] / resampled[:, column] - 1, [2.5, 97.5])
        gain = totals[:, ours].sum() / totals[:, column].sum() - 1
        yield {
            "rule": name,
            "rounds": rounds,
            "block efficiency": float(totals[:, column].sum() / rounds),
            "spectr-gbv over it": f"{gain:+.1%} ({low:+.1%} to {high:+.1%})",
        }


def _expected_tokens(whole: recorded.Round, memory: Modifications) -> Float[Array, " R"]:
    """Averaged over the rotations of the drafts, which are all equally likely."""
    order = jnp.arange(whole[0].drafts)

    def accepted(first: Array) -> Float[Array, " R"]:
        one, every = (
            recorded.of_drafts(whole, first[None]),
            recorded.of_drafts(whole, jnp.roll(order, -first)),
        )
        alone = (verify.token.odds(*one), verify.spectr_gbv.odds(*one), verify.gbv.odds(*one, memory))
        together = [rule.odds(*every) for rule in _ALL_DRAFTS.values()]
        together.append(published.odds(*every, published.blank(every[0].depth)))
        return jnp.array([0, *(x.accepted(one[0]) for x in alone), *(x.accepted(every[0]) for x in together)])

    return 1 + jax.lax.map(accepted, order).mean(0)


def time_rules(vocabulary: int, drafts: int, length: int, top_k: int, repeats: int) -> Rows:
    """Mean times over random rounds, from the two distributions to a verdict."""
    for kept in (None, top_k):
        make = jax.jit(functools.partial(_random_round, shape=(drafts, length + 1, vocabulary), top_k=kept))
        judges = {name: jax.jit(functools.partial(_judge, rule)) for name, rule in _ALL_DRAFTS.items()}
        seconds: dict[str, list[float]] = {name: [] for name in judges}
        for key in jax.random.split(jax.random.key(0), 1 + repeats):
            arguments = jax.block_until_ready((key, *make(key)))
            for name, judge in judges.items():
                seconds[name].append(timed(judge, *arguments)[1])
        for name, (_, *compiled) in seconds.items():
            yield {"top-k": kept or "off", "rule": name, "ms": 1e3 * statistics.mean(compiled)}


def _judge(
    rule: verify.Rule, key: PRNGKeyArray, tree: Tree, proposed: Distribution, wanted: Distribution
) -> verify.Verdict:
    tree, draft_probs, target_probs = on_shortlists(tree, proposed, wanted)
    assert draft_probs is not None
    return rule(key, tree, draft_probs, target_probs)


def _random_round(
    key: PRNGKeyArray, shape: tuple[int, int, int], top_k: int | None
) -> tuple[Tree, Distribution, Distribution]:
    """Peaked distributions, so that drafts share a prefix about as often as real ones do."""
    target_key, error_key, draft_key = jax.random.split(key, 3)
    wanted = 3 * jax.random.gumbel(target_key, shape)
    proposed = wanted + jax.random.normal(error_key, shape)
    drafts = jnp.zeros((shape[0], shape[1] - 1), jnp.int32)
    for depth, draw_key in enumerate(jax.random.split(draft_key, drafts.shape[1])):
        first = first_copies(drafts)[:, -1]
        drafts = drafts.at[:, depth].set(jax.random.categorical(draw_key, proposed[first, depth]))
    tree, *logits = verify.from_arrays(drafts, proposed[:, :-1], wanted)
    kept = [largest(each, top_k) if top_k else (each, None) for each in logits]
    draft, target = (Distribution(jax.nn.softmax(values), tokens) for values, tokens in kept)
    return tree, draft, target
