"""A conversation, one turn at a time."""

import copy
from collections.abc import Generator
from typing import Any

from tts_jax.errors import InputError
from tts_jax.jobs.prompts import Record
from tts_jax.options import GenerationOptions
from tts_jax.serving.answer import Result
from tts_jax.serving.request import Request, Requests
from tts_jax.serving.scheduler import Scheduler
from tts_jax.serving.stream import Stream
from tts_jax.serving.submission import Event, Legacy, Submission
from tts_jax.system import hosts
from tts_jax.text.messages import standard
from tts_jax.text.tokenizer import Messages


class Chat:
    """Each turn reuses the cache of the turns before it, and keeps what the drafter has learned.

    A turn that fails or is abandoned is left out of the conversation.

    Attributes:
        results: Of the turns so far.
    """

    def __init__(
        self, requests: Requests, scheduler: Scheduler, options: GenerationOptions, messages: Messages = ()
    ) -> None:
        self._requests, self._scheduler, self._options = requests, scheduler, options.seeded()
        self._batch = None if options.seed is None else scheduler.private_batch()
        self._legacy: Legacy | None = None
        self._latest: Submission | None = None
        self.reset(messages)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return copy.deepcopy(self._messages)

    def reset(self, messages: Messages = ()) -> None:
        """Starts again from these messages. The drafter keeps what it has learned."""
        self._messages = standard(messages)
        self.results: list[Result] = []

    def send(self, turn: str | Messages) -> Result:
        """A turn is the user's text, or any messages, such as the results of tools."""
        return self.stream(turn).result

    def stream(self, turn: str | Messages) -> Stream:
        """Yields the answer's text. Its result is then the last of `results`."""
        earlier = sum(message["role"] == "assistant" for message in self._messages)
        said = [{"role": "user", "content": turn}] if isinstance(turn, str) else standard(turn)
        if not said or (isinstance(turn, str) and not turn.strip()):
            raise InputError(f"turn {earlier + 1} is empty, or is not text")
        if said[-1]["role"] == "assistant":
            raise InputError("a turn of a chat cannot end with the assistant's message")
        before, messages = self._messages, self._messages + said
        request = hosts.from_leader(lambda: self._requests.make(Record(messages), 0, self._options))

        def remember(result: Result) -> None:
            # A stream may be read to its end after the conversation has gone on without it.
            if self._latest and self._messages is before:
                self._messages, self._legacy = [*messages, result.message], self._latest.legacy
                self.results.append(result)

        return Stream(self._answer(request._replace(earlier_turns=earlier)), remember)

    def _answer(self, request: Request) -> Generator[Event]:
        if self._latest:
            self._scheduler.cancel(self._latest)
        self._latest = self._scheduler.submit([request], batch=self._batch, legacy=self._legacy)
        yield from self._scheduler.follow(self._latest)
