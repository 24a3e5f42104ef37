"""Whether the planner's estimates of what a round costs are right on this machine."""

from typing import Annotated

import typer

import tts_jax
from benchmarks import rounds, tables
from benchmarks.tables import Positive, Rows
from tts_jax.options import DEFAULT_MODEL
from tts_jax.planning.plan import Work


def measure(
    model: str = DEFAULT_MODEL,
    drafter: str = "auto",
    quantize: str | None = None,
    batch_size: Annotated[list[int], typer.Option(min=1, help="Repeats.")] = [1, 2, 4, 16],
    draft_length: Positive = 3,
    context: Positive = 16,
) -> Rows:
    """A plain round and a drafted one, estimated and measured. Only their ratio guides the planner."""
    drafting = tts_jax.load(
        model, drafter=drafter, quantize=quantize, adapt="off", drafts=1, draft_length=draft_length
    )
    plain = drafting.replace(drafter="none")
    for rows in batch_size:
        estimates = drafting.budget.estimates._replace(rows=rows, length=context)
        expected = [estimates.round(Work(shape)).fixed for shape in (None, drafting.decoder.shape)]
        found = [rounds.in_full_batch(each, [context] * rows, raw=True, seed=0) for each in (plain, drafting)]
        yield {
            "rows": rows,
            "plain, estimated ms": 1e3 * expected[0],
            "plain, measured ms": 1e3 * found[0],
            "drafted over plain, estimated": expected[1] / expected[0],
            "drafted over plain, measured": found[1] / found[0],
        }


if __name__ == "__main__":
    tables.run(measure)
