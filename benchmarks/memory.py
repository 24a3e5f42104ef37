"""The drafter with no weights that learns, beside the one that only copies, and beside a model."""

import collections
from pathlib import Path
from typing import Annotated, Any

import typer

import tts_jax
from benchmarks import tables
from benchmarks.tables import Positive, Rows
from tts_jax.bench.grid import OWN_PROMPTS
from tts_jax.jobs.prompts import read_prompts
from tts_jax.options import DEFAULT_MODEL, GenerationOptions

ARMS: dict[str, dict[str, Any]] = {
    "plain": {"drafter": "none"},
    "ngram": {"drafter": "ngram"},
    "memory": {"drafter": "memory"},
    "memory, by request": {"drafter": "memory", "adapt_scope": "request"},
    "model": {"join_memory": False},
    "model and memory": {"join_memory": True},
}


def measure(
    model: str = DEFAULT_MODEL,
    drafter: Annotated[str, typer.Option(help="For the arms with a model.")] = "auto",
    prompts: Path = OWN_PROMPTS,
    count: Positive = 48,
    arm: Annotated[list[str], typer.Option(help="Repeats.")] = ["ngram", "memory"],
    nodes: Annotated[int | None, typer.Option(min=1, show_default="the planner's")] = None,
    temperature: Annotated[float, typer.Option(min=0)] = 0,
    max_tokens: Positive = 128,
) -> Rows:
    """One prompt at a time, prefill aside. Each arm keeps what it learns. Only near-ties part texts."""
    tables.require_known("arm", arm, ARMS)
    rule = "coupled" if temperature else "spectr-gbv"
    first = tts_jax.load(model, drafter="none", batch_size=1, verify=rule)
    shape = {"drafts": 1, "draft_length": nodes} if nodes else {}
    engines = {name: first.replace(**{"drafter": drafter} | shape | ARMS[name]) for name in arm}
    totals: dict[str, dict[str, float]] = {name: collections.defaultdict(float) for name in arm}
    for seed, record in enumerate(read_prompts(prompts)[:count]):
        options = GenerationOptions(temperature=temperature, seed=seed, max_tokens=max_tokens)
        for name, engine in engines.items():
            submission = engine.scheduler.submit(engine.prepare([record], options))
            for stats in (
                event.result.stats for event in engine.scheduler.follow(submission) if event.result
            ):
                for figure in ("tokens", "rounds", "decode_seconds"):
                    totals[name][figure] += getattr(stats, figure)
    lengths = {name: each["tokens"] / each["rounds"] for name, each in totals.items()}
    speeds = {name: each["tokens"] / each["decode_seconds"] for name, each in totals.items()}
    for name in arm:
        yield {
            "arm": name,
            "tokens": int(totals[name]["tokens"]),
            "tokens a round": lengths[name],
            "over the first": lengths[name] / lengths[arm[0]],
            "ms a round": 1e3 * lengths[name] / speeds[name],
            "tokens/s": speeds[name],
            "speed over the first": speeds[name] / speeds[arm[0]],
        }


if __name__ == "__main__":
    tables.run(measure)
