"""A conversation, one turn at a time."""

from collections.abc import Iterator

from tts_jax.jobs.prompts import Record
from tts_jax.options import GenerationOptions
from tts_jax.serving.answer import Result
from tts_jax.serving.request import Request, Requests
from tts_jax.serving.scheduler import Scheduler
from tts_jax.serving.submission import Legacy, Submission, in_order
from tts_jax.system import hosts


class Chat:
    """Each turn reuses the cache of the turns before it, and keeps what the drafter has learned.

    A turn that fails or is abandoned is left out of the conversation.

    Attributes:
        results: Of the turns so far.
    """

    def __init__(self, requests: Requests, scheduler: Scheduler, options: GenerationOptions) -> None:
        self._requests, self._scheduler, self._options = requests, scheduler, options.seeded()
        self._batch = None if options.seed is None else scheduler.private_batch()
        self._legacy: Legacy | None = None
        self._latest: Submission | None = None
        self._asked: list[str] = []
        self.results: list[Result] = []

    @property
    def messages(self) -> list[dict[str, str]]:
        return [
            {"role": role, "content": content}
            for text, result in zip(self._asked, self.results, strict=True)
            for role, content in (("user", text), ("assistant", result.answer))
        ]

    def send(self, text: str) -> Result:
        for _ in self.stream(text):
            pass
        return self.results[-1]

    def stream(self, text: str) -> Iterator[str]:
        """Yields the answer's text. Its result is then the last of `results`."""
        return self._answer(text, hosts.from_leader(lambda: self._request(text)))

    def _request(self, text: str) -> Request:
        first, *later = *self._asked, text
        record = Record(first, later_turns=tuple(later), goes_on=True)
        return self._requests.make(record, 0, self._options, tuple(each.answer for each in self.results))

    def _answer(self, text: str, request: Request) -> Iterator[str]:
        if self._latest:
            self._scheduler.cancel(self._latest)
        self._latest = submission = self._scheduler.submit([request], batch=self._batch, legacy=self._legacy)
        for event in in_order(self._scheduler.follow(submission), Result.or_raise):
            if isinstance(event, str):
                yield event
            else:
                self.results.append(event)
                self._asked.append(text)
                self._legacy = submission.legacy
