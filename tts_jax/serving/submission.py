"""Requests that were submitted together, and the events by which their client hears of them."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tts_jax.adapt.learner import Adapter
from tts_jax.serving.answer import Answer, Result
from tts_jax.serving.filters import Filters
from tts_jax.serving.request import Request, Requests
from tts_jax.text.stream import Piece


class Event(NamedTuple):
    """More of the `answer` to the request at `index`. The last event of each turn has its `result`."""

    index: int  # type: ignore[assignment]
    piece: Piece
    result: Result | None
    answer: Answer


class Legacy(NamedTuple):
    """What the next turn of a conversation takes over from a `Job`."""

    shard: int
    adapter: Adapter | None
    scope: int


class Submission:
    """The scheduler appends to `events`, and the client takes from them.

    Attributes:
        tokens: The most that its answers may have together.
        reach: The most that one of its rows may come to hold.
        waiting: The places of the requests that have not begun.
        unfinished: How many have not ended.
        legacy: What its last job left.
        failure: What ended them all, if the device or a program failed.
        done: Whether all of its events have come.
        decode_seconds: Of the rounds that any of them took part in.
    """

    def __init__(self, requests: Sequence[Request], salt: str | None, legacy: Legacy | None) -> None:
        self._requests, self.salt, self._inherited = requests, salt, legacy
        self.filters = Filters.covering(requests)
        self.tokens = sum(each.max_tokens * each.turns_left for each in requests)
        self.reach = max((each.reach * each.turns_left for each in requests), default=0)
        self.waiting, self.unfinished = range(len(requests)), len(requests)
        self.legacy: Legacy | None = None
        self.events: collections.deque[Event] = collections.deque()
        self.failure: Exception | None = None
        self.cancelled, self.done = False, not requests
        self.decode_seconds = 0.0

    @property
    def is_over(self) -> bool:
        return self.cancelled or self.failure is not None or not self.unfinished

    @property
    def is_under_way(self) -> bool:
        return self.unfinished > len(self.waiting)

    def next_job(self, maker: Requests) -> "Job":
        index, self.waiting = self.waiting[0], self.waiting[1:]
        job = Job(self, index, Answer(self._requests[index], maker))
        if self._inherited:
            (job.shard, job.adapter, job.scope), job.stays = self._inherited, True
        return job

    def end(self, job: "Job") -> None:
        self.unfinished -= 1
        self.legacy = Legacy(job.shard, job.adapter, job.scope)


@dataclasses.dataclass(eq=False)
class Job:
    """One sample of one record, through all of its turns.

    Attributes:
        stays: Whether it must keep its `shard`, which has held its text.
        adapter: Under scope "request", a stripe with what it had taught when it last left a row.
        reuses: Whether it may begin with another request's entries.
        scope: Keeps what it teaches the memory to itself, unless it is 0.
    """

    submission: Submission
    index: int
    answer: Answer
    shard: int = 0
    stays: bool = False
    adapter: Adapter | None = None
    reuses: bool = True
    scope: int = 0

    @property
    def length(self) -> int:
        return len(self.answer.request.tokens) + len(self.answer.token_ids)

    @property
    def text(self) -> Int[np.ndarray, " P"]:
        return np.concatenate([self.answer.request.tokens, np.array(self.answer.token_ids, np.int32)])

    @property
    def reusable(self) -> Int[np.ndarray, " P"]:
        """The start of its text that may come from the cache, which holds no log-probabilities."""
        unscored = self.answer.unscored
        return self.text[: unscored.start + 1] if unscored else self.text

    def report(self) -> None:
        answer = self.answer
        piece, result = answer.stream.take(), answer.result if answer.finish_reason else None
        if any(piece) or result:
            self.submission.events.append(Event(self.index, piece, result, answer))


def in_order(
    events: Iterable[Event], on_result: Callable[[Result], object] = lambda result: None
) -> Iterator[str | Result]:
    """Each answer's text, piece by piece, and then its result.

    `on_result` hears of a result at once, even if an earlier answer is still under way.
    """
    held: dict[int, collections.deque[str | Result | None]] = collections.defaultdict(collections.deque)
    head = 0
    for index, piece, result, answer in events:
        held[index].extend([piece.text] if piece.text else [])
        if result:
            on_result(result)
            # None marks the end of a conversation.
            held[index].extend([result, None] if answer.request.turns_left == 1 else [result])
        while held.get(head):
            if (item := held[head].popleft()) is None:
                del held[head]
                head += 1
            else:
                yield item
