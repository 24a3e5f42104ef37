"""Ranks fixed shapes without timing each, to pick the finalists that the planner is held against."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tts_jax import verify
from tts_jax.api import Engine
from tts_jax.bench import recorded
from tts_jax.bench.timing import Rows
from tts_jax.drafters.base import Shape
from tts_jax.options import GenerationOptions
from tts_jax.planning.plan import Work
from tts_jax.runtime.cost_table import CostTable
from tts_jax.text.prompts import Record
from tts_jax.verify.greedy_block import Modifications

GRID = tuple(
    Shape(drafts, length, drafts * length)
    for drafts, length in itertools.product((1, 2, 3), (2, 3, 5, 7, 10, 15))
    if 3 <= drafts * length <= 21
)


def rank(engine: Engine, records: Sequence[Record], max_tokens: int, grid: Sequence[Shape] = GRID) -> Rows:
    """Acceptance on the parts of one large recorded tree, over each shape's measured cost."""
    options = GenerationOptions(seed=0, temperature=0.7, max_tokens=max_tokens)
    drafts, length, _, _ = map(max, zip(*grid, strict=True))
    score = functools.partial(_expected_tokens, tuple(grid))
    scores = list(
        recorded.record(engine, records, options, Shape(drafts, length, drafts * length), score, len(grid))
    )
    costs = CostTable(engine.setup, engine.prepare(records[:1], options)[0].sampling, size=1, capacity=512)
    kinds = [str(record.fields.get("kind", "all")) for record in records]
    lengths = {
        kind: np.concatenate([x for x, own in zip(scores, kinds, strict=True) if own == kind]).mean(0)
        for kind in dict.fromkeys(kinds)
    }
    for place, shape in enumerate(grid):
        seconds = costs.round(Work(shape, engine.setup.menu.chunk)).fixed
        speeds = {f"tokens/s, {kind}": float(each[place] / seconds) for kind, each in lengths.items()}
        yield {"K": shape.drafts, "L": shape.length, **speeds}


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
