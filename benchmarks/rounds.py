"""The time of one round, for the checkpoints of `stand_ins` or for real ones."""

import statistics
from collections.abc import Sequence
from typing import Any

from tts_jax import Engine
from tts_jax.bench import stand_ins
from tts_jax.bench.timing import timed
from tts_jax.errors import InputError
from tts_jax.options import GenerationOptions


def seconds_each(engine: Engine, lengths: Sequence[int], **options: Any) -> float:
    """With prompts of these lengths. One goes through `generate`, whose second run is timed."""
    if len(lengths) > 1:
        return in_full_batch(engine, lengths, **options)
    (record,) = stand_ins.prompts(lengths)
    *_, stats = (engine.generate(record.prompt, **options).stats for _ in range(2))
    return stats.decode_seconds / stats.rounds


def in_full_batch(engine: Engine, lengths: Sequence[int], periods: int = 3, **options: Any) -> float:
    """Rows join one after another, so the clock starts when all are decoding. None of them ends."""
    endless = GenerationOptions.model_validate(options | {"max_tokens": None, "ignore_eos": True})
    scheduler, stride = engine.scheduler, engine.decoder.stride
    submission = engine.submit(engine.prepare(stand_ins.prompts(lengths), endless))

    def period() -> int:
        """Returns its rounds, which count once for each row."""
        before = scheduler.totals.rounds
        for _ in range(stride):
            scheduler.step()
        if submission.failure:
            raise submission.failure
        return scheduler.totals.rounds - before

    while period() < stride * min(len(lengths), engine.batch_size) and submission.unfinished == len(lengths):
        pass
    seconds = [timed(period)[1] for _ in range(periods)]
    running = scheduler.occupancy.running
    scheduler.cancel(submission)
    scheduler.step()
    if running != len(lengths):
        raise InputError(f"only {running} of {len(lengths)} rows were still decoding")
    return statistics.median(seconds) / stride
