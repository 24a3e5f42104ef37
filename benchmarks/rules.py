"""What each verification rule accepts."""

from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import typer
from jaxtyping import Array, Float

import tts_jax
from benchmarks import recorded, tables
from benchmarks.published import published
from benchmarks.tables import Positive, Rows
from tts_jax import verify
from tts_jax.bench.grid import OWN_PROMPTS
from tts_jax.drafters.base import Shape
from tts_jax.jobs.prompts import read_prompts
from tts_jax.options import DEFAULT_MODEL, GenerationOptions
from tts_jax.verify.greedy_block import Modifications

_ONE_DRAFT = ("plain", "token, one draft", "spectr-gbv, one draft", "gbv")
_ALL_DRAFTS = {
    name: getattr(verify, name.replace("-", "_")) for name in ("token", "spectr", "spectr-gbv", "balanced")
}
_NAMES = (*_ONE_DRAFT, *_ALL_DRAFTS, "as published (inexact, unmodified)")
_RESAMPLES = 10_000


def measure(
    model: str = DEFAULT_MODEL,
    drafter: str = "auto",
    prompts: Path = OWN_PROMPTS,
    temperature: Annotated[float, typer.Option(min=0.01)] = 0.7,
    max_tokens: Positive = 192,
    drafts: Positive = 3,
    draft_length: Positive = 8,
) -> Rows:
    """Each rule's expected tokens per round on the same trees, with 95% intervals paired over prompts."""
    records = read_prompts(prompts)
    engine = tts_jax.load(model, drafter=drafter, adapt="off", int8_drafter=False)
    options = GenerationOptions(temperature=temperature, max_tokens=max_tokens, seed=0)
    shape = Shape(drafts, draft_length, drafts * draft_length)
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


if __name__ == "__main__":
    tables.run(measure)
