"""The host loop: requests in, text and results out, in order."""

from collections.abc import Iterator, Sequence

import tokenizers

from tts_jax.adapt.learner import Adapter
from tts_jax.planning.planner import Planner
from tts_jax.runtime.answer import Answer, Result
from tts_jax.runtime.batch import Batch, first_bucket
from tts_jax.runtime.cost_table import CostTable
from tts_jax.runtime.request import Request, stack_sampling
from tts_jax.runtime.worker import Setup


class Run:
    """One call's requests. Iterating yields each answer's text, piece by piece, then its result.

    Attributes:
        adapter: What the drafter has learned from the batches finished so far.
    """

    def __init__(self, setup: Setup, tokenizer: tokenizers.Tokenizer, requests: Sequence[Request]) -> None:
        self._setup, self._tokenizer, self._requests = setup, tokenizer, requests
        self._size = max(1, min(setup.device.batch_size, len(requests)))
        self.adapter: Adapter | None = None

    def __iter__(self) -> Iterator[str | Result]:
        if not (first := self._requests[: self._size]):
            return
        costs = CostTable(self._setup, stack_sampling(first), first_bucket(first))
        planner = Planner(self._setup.menu, costs)
        for start in range(0, len(self._requests), self._size):
            yield from self._run_batch(planner, self._requests[start : start + self._size])

    def _run_batch(self, planner: Planner, requests: Sequence[Request]) -> Iterator[str | Result]:
        programs = self._setup.programs
        compiled_before, started = programs.compile_seconds, programs.clock()
        learner = self._setup.decoder.learner
        carried = self.adapter if learner and learner.scope == "run" else None
        batch = Batch(self._setup, planner, requests, self._size, carried)
        batch.prefill()
        prefilled = programs.clock()

        answers = [Answer(request, self._tokenizer) for request in requests]
        reported = 0
        for info in batch.steps():
            for row, answer in enumerate(answers):
                if answer.finish_reason is None:
                    answer.absorb(info, row)
                    answer.stats.compile_seconds = programs.compile_seconds - compiled_before
                    answer.stats.prefill_seconds = prefilled - started
                    answer.stats.decode_seconds = programs.clock() - prefilled
                if answer.finish_reason is not None:
                    batch.end(row)

            for answer in answers[reported:]:
                if text := answer.take_text():
                    yield text
                if answer.finish_reason is None:
                    break
                reported += 1
                yield answer.result()
        self.adapter = batch.adapter
