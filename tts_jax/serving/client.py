"""The calls that take text and give text."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

from tts_jax.errors import validated
from tts_jax.jobs.prompts import Record
from tts_jax.options import GenerationOptions
from tts_jax.serving.answer import Result
from tts_jax.serving.chat import Chat
from tts_jax.serving.request import Request, Requests
from tts_jax.serving.scheduler import Scheduler
from tts_jax.serving.submission import Submission, in_order
from tts_jax.system import hosts
from tts_jax.text.tokenizer import Prompt


class Client:
    """The half of an `Engine` that turns calls into requests for its scheduler."""

    requests: Requests
    scheduler: Scheduler

    @overload
    def generate(self, prompts: Prompt, **options: Any) -> Result: ...
    @overload
    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Result]: ...
    def generate(self, prompts: Any, **options: Any) -> Result | list[Result]:
        """Answers a text or a list of messages; given a list of either, returns a list.

        `options` are the fields of `GenerationOptions`, such as `temperature` and `seed`.
        """
        many = isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], Mapping))
        records = (
            [Record(p, origin=f"prompt {i}") for i, p in enumerate(prompts)] if many else [Record(prompts)]
        )
        results = [event for event in self._answer(records, options) if isinstance(event, Result)]
        return results if many else results[0]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Yields the pieces of the text that `generate` would return, as they are settled."""
        return (event for event in self._answer([Record(prompt)], options) if isinstance(event, str))

    def chat(self, **options: Any) -> Chat:
        """Begins a conversation. `options` are those of `generate`, and hold for every turn."""
        return Chat(self.requests, self.scheduler, validated(GenerationOptions, options))

    def prepare(
        self, records: Sequence[Record], options: GenerationOptions, samples: int = 1
    ) -> list[Request]:
        """Checks and tokenises every prompt, and settles its settings. Needs no weights."""
        seeded = options.seeded()
        firsts = hosts.from_leader(
            lambda: [self.requests.make(record, place, seeded) for place, record in enumerate(records)]
        )
        return [first._replace(sample=sample) for first in firsts for sample in range(samples)]

    def submit(self, requests: Sequence[Request]) -> Submission:
        """Queues those of `prepare`, apart from all others, so that their seed repeats them."""
        return self.scheduler.submit(requests, batch=self.scheduler.private_batch())

    def _answer(self, records: Sequence[Record], options: Mapping[str, Any]) -> Iterator[str | Result]:
        """Checks the request at once, and submits it when the first event is asked for."""
        given = validated(GenerationOptions, options)
        requests = self.prepare(records, given)

        def events() -> Iterator[str | Result]:
            submission = self.scheduler.submit(requests) if given.seed is None else self.submit(requests)
            with contextlib.closing(self.scheduler.follow(submission)) as followed:
                yield from in_order(followed, Result.or_raise)

        return events()
