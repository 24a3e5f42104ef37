"""The planner's defaults against settings picked by hand."""

import collections
import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tts_jax import verify
from tts_jax.api import Engine
from tts_jax.bench import adaptation, recorded
from tts_jax.checkpoints.checkpoint import Checkpoint
from tts_jax.checkpoints.export import write_checkpoint
from tts_jax.drafters.base import Shape
from tts_jax.options import GenerationOptions
from tts_jax.planning.plan import Work
from tts_jax.runtime.answer import Stats
from tts_jax.runtime.cost_table import CostTable
from tts_jax.text.prompts import Record
from tts_jax.verify.greedy_block import Modifications

GRID = tuple(
    Shape(drafts, length, drafts * length)
    for drafts, length in itertools.product((1, 2, 3), (2, 3, 5, 7, 10, 15))
    if 3 <= drafts * length <= 21
)
_STRIDES = (5, 20)


def sweep(
    engine: Engine,
    records: Sequence[Record],
    temperatures: Sequence[float],
    max_tokens: int,
    grid: Sequence[Shape] = GRID,
    strides: Sequence[int] = _STRIDES,
    finalists: Sequence[Shape] = (),
) -> Iterator[dict[str, Any]]:
    """Times the default beside each kind of prompt's two best shapes, and the best of all with training.

    Given the `finalists` of an earlier sweep, it times those alone.
    """
    kinds = [str(record.fields.get("kind", "all")) for record in records]
    if finalists:
        best, strides = finalists[0], ()
    else:
        speeds = _predicted_speeds(engine, records, kinds, max_tokens, grid)
        finalists = sorted({grid[place] for row in speeds.values() for place in np.argsort(-row)[:2]})
        best = grid[int(np.argmax(sum(speeds.values())))]

    def fixed(shape: Shape, **options: Any) -> Engine:
        return engine.replace(drafts=shape.drafts, draft_length=shape.length, **options)

    arms = {
        "default": engine,
        **{f"K {each.drafts}, L {each.length}": fixed(each, adapt="off") for each in finalists},
        **{f"K {best.drafts}, L {best.length}, S {s}": fixed(best, adapt="on", stride=s) for s in strides},
    }
    for temperature in temperatures:
        runs = _interleaved(arms, records, temperature=temperature, max_tokens=max_tokens)
        for kind in dict.fromkeys([*kinds, "all"]):
            chosen = [kind in (each, "all") for each in kinds]
            measured = {name: _speed(list(itertools.compress(run, chosen))) for name, run in runs.items()}
            share = measured["default"] / max(speed for name, speed in measured.items() if name != "default")
            yield {"temperature": temperature, "kind": kind, **measured, "default over best fixed": share}


def drafters(engine: Engine, records: Sequence[Record], max_tokens: int) -> Iterator[dict[str, Any]]:
    """What the default makes of a good drafter, a mismatched one and a useless one."""
    checkpoint = Checkpoint(engine.drafter_name)
    with tempfile.TemporaryDirectory() as folder:
        adaptation.write_pruned(checkpoint, pruned := Path(folder, "pruned"))
        _write_random(checkpoint, useless := Path(folder, "useless"))
        names = {"none": "none", "random weights": useless, "pruned": pruned, "ngram": "ngram"}
        arms = {name: engine.replace(drafter=drafter) for name, drafter in names.items()}
        runs = _interleaved({**arms, "as published": engine}, records, max_tokens=max_tokens, ignore_eos=True)
    for name, run in runs.items():
        counts = ("tokens", "rounds", "plain_rounds", "updates")
        yield {
            "drafter": name,
            **{count.replace("_", " "): sum(getattr(stats, count) for stats in run) for count in counts},
            "tokens/s": _speed(run),
            "over plain": _speed(run) / _speed(runs["none"]),
        }


def _interleaved(
    arms: Mapping[str, Engine], records: Sequence[Record], **options: Any
) -> dict[str, list[Stats]]:
    """Each prompt is a call of its own, so every planner starts from nothing each time."""
    runs = collections.defaultdict(list)
    for (seed, record), (name, arm) in itertools.product(enumerate(records), arms.items()):
        runs[name].append(arm.generate(record.prompt, seed=seed, **options).stats)
    return runs


def _speed(run: Sequence[Stats]) -> float:
    return sum(stats.tokens for stats in run) / sum(stats.decode_seconds for stats in run)


def _predicted_speeds(
    engine: Engine, records: Sequence[Record], kinds: Sequence[str], max_tokens: int, grid: Sequence[Shape]
) -> dict[str, Float[np.ndarray, " shapes"]]:
    """Acceptance on the parts of one large recorded tree, over each shape's measured cost."""
    options = GenerationOptions(seed=0, temperature=0.7, max_tokens=max_tokens)
    drafts, length, _, _ = map(max, zip(*grid, strict=True))
    score = functools.partial(_expected_tokens, tuple(grid))
    scores = list(
        recorded.record(engine, records, options, Shape(drafts, length, drafts * length), score, len(grid))
    )
    costs = CostTable(engine.setup, engine.prepare(records[:1], options)[0].sampling, size=1, capacity=512)
    seconds = np.array([costs.round(Work(shape, engine.setup.menu.chunk)).fixed for shape in grid])
    return {
        kind: np.concatenate([x for x, own in zip(scores, kinds, strict=True) if own == kind]).mean(0)
        / seconds
        for kind in set(kinds)
    }


def _expected_tokens(
    grid: Sequence[Shape], whole: recorded.Round, _: Modifications
) -> Float[Array, " shapes"]:
    tree, draft_probs, target_probs = whole
    routes = tree.routes
    assert routes is not None

    def accepted(size: Array) -> Array:
        inside = (jnp.arange(tree.drafts)[:, None] < size[0]) & (jnp.arange(tree.depth + 1) <= size[1])
        part = dataclasses.replace(tree, routes=inside * routes)
        return verify.spectr_gbv.odds(part, draft_probs, target_probs).accepted(part)

    return 1 + jax.lax.map(accepted, jnp.array([shape[:2] for shape in grid]))


def _write_random(checkpoint: Checkpoint, folder: Path) -> None:
    tensors = checkpoint.model.random_tensors(jax.random.key(0), jnp.bfloat16)
    config = checkpoint.source.read_json("config.json")
    write_checkpoint(folder, config, jax.device_get(dict(tensors)), [checkpoint.tokenizer_file()])
