"""The host loop: requests in, text and results out."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import tokenizers

from tts_jax.adapt.learner import Adapter
from tts_jax.serving.answer import Answer, Result
from tts_jax.serving.batch import Batch
from tts_jax.serving.request import Request, Requests
from tts_jax.serving.worker import Setup


class Means(NamedTuple):
    """What an engine lends to its runs.

    Attributes:
        setup: For a number of rows.
        rows: Given the tokens that a row may reach, how many such rows fit and pay.
        capacity: Given some rows and the tokens that they may reach, the size of their cache.
    """

    setup: Callable[[int], Setup]
    rows: Callable[[int], int]
    capacity: Callable[[int, int], int]
    requests: Requests
    tokenizer: tokenizers.Tokenizer


class News(NamedTuple):
    """The answers that have begun, with their requests' indices, and the results of those that ended."""

    begun: list[tuple[int, Answer]]
    ended: list[Result]


class Run:
    """One command, call or chat. One that `keeps_cache` takes one request at a time, all with equal options.

    Attributes:
        decode_seconds: Of all its answers together.
    """

    def __init__(self, means: Means, keeps_cache: bool = False) -> None:
        self._means, self._keeps_cache = means, keeps_cache
        self._learned: Adapter | None = None
        self._batch: Batch | None = None
        self.decode_seconds = 0.0

    @property
    def adapter(self) -> Adapter | None:
        return self._batch.adapter if self._batch else self._learned

    def answer(
        self, requests: Sequence[Request], on_result: Callable[[Result], None] = lambda result: None
    ) -> Iterator[str | Result]:
        """Yields each answer's text, piece by piece, and then its result, in order.

        `on_result` hears of a result at once, even if an earlier answer is still under way.
        """
        unreported: dict[int, collections.deque[Answer]] = collections.defaultdict(collections.deque)
        head = 0
        for begun, ended in self.progress(requests):
            for index, answer in begun:
                unreported[index].append(answer)
            for result in ended:
                on_result(result)
            while turns := unreported.get(head):
                if text := turns[0].take_text():
                    yield text
                if not turns[0].finish_reason:
                    break
                yield turns.popleft().result
                if not turns:
                    del unreported[head]
                    head += 1

    def progress(self, requests: Sequence[Request]) -> Iterator[News]:
        """Yields after each chunk.

        Requests that may need more memory than a full batch leaves them wait for a smaller one. Those
        that use other filters need other programs, and so another batch.
        """
        groups: dict[tuple[int, object], collections.deque[int]] = collections.defaultdict(collections.deque)
        terms = filters = None
        for index, request in enumerate(requests):
            if request.terms is not terms:
                terms, sampling = request.terms, request.sampling
                filters = (jax.tree.structure(sampling), np.shape(sampling.end_tokens))
            groups[self._means.rows(request.reach), filters].append(index)
        for (rows, _), waiting in groups.items():
            longest = max(requests[index].reach for index in waiting)
            batch = self._batch_of(min(rows, len(waiting)), requests[waiting[0]], longest)
            try:
                yield from self._drain(batch, requests, waiting)
            except (Exception, KeyboardInterrupt):
                # A call that was cut short has consumed the state, and perhaps the adapter.
                is_lost = any(each.is_deleted() for each in jax.tree.leaves(batch.adapter))
                self._learned, self._batch = None if is_lost else batch.adapter, None
                raise
            finally:
                if self._batch and not self._keeps_cache:
                    self._learned, self._batch = batch.adapter, None
                # Its cache must be gone before the next group's is made.
                del batch

    def _drain(
        self, batch: Batch, requests: Sequence[Request], waiting: collections.deque[int]
    ) -> Iterator[News]:
        indices: dict[int, int] = {}
        starting: dict[int, Answer] = {}
        all_tokens = sum(requests[i].max_tokens * (1 + len(requests[i].record.later_turns)) for i in waiting)
        while waiting or starting or batch.answers:
            news = News([], [])
            for row in range(batch.size):
                if waiting and row not in batch.answers and row not in starting:
                    indices[row] = waiting.popleft()
                    starting |= self._begin(row, indices[row], requests[indices[row]], news)
            if starting:
                # One row has an opening after each answer, but several may have none before their last.
                batch.start(starting, starting[0].request.max_tokens if batch.size == 1 else all_tokens)

            before = batch.clocks
            for row, answer in (batch.step() if batch.answers else {}).items():
                # A conversation keeps its row, and with it its cache and its adapter.
                starting |= self._begin(row, indices[row], self._end(answer, news), news)
            self.decode_seconds += batch.clocks.decode_seconds - before.decode_seconds
            yield news

    def _begin(self, row: int, index: int, request: Request | None, news: News) -> dict[int, Answer]:
        """The answer for a row to start on, if any. A turn that has an error ends at once."""
        while request:
            news.begun.append((index, answer := Answer(request, self._means.tokenizer)))
            if not answer.finish_reason:
                return {row: answer}
            request = self._end(answer, news)
        return {}

    def _end(self, answer: Answer, news: News) -> Request | None:
        news.ended.append(result := answer.result)
        return self._means.requests.after(answer.request, result.answer)

    def _batch_of(self, size: int, like: Request, longest: int) -> Batch:
        if self._batch:
            self._batch.answers.clear()
            return self._batch
        setup = self._means.setup(size)
        shared = setup.decoder.learner and setup.decoder.learner.scope == "run"
        adapter = self._learned if shared else None
        self._batch = Batch(setup, like.sampling, size, self._means.capacity(size, longest), adapter)
        return self._batch
