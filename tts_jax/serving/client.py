"""The calls that take text and give text."""

import contextlib
from collections.abc import Generator, Mapping, Sequence
from typing import Any, overload

from pydantic import Field

from tts_jax.errors import InputError, validated
from tts_jax.jobs import arguments
from tts_jax.jobs.prompts import Record
from tts_jax.options import GenerationOptions, Options
from tts_jax.serving.answer import Result
from tts_jax.serving.chat import Chat
from tts_jax.serving.request import Request, Requests
from tts_jax.serving.scheduler import Scheduler
from tts_jax.serving.stream import Stream
from tts_jax.serving.submission import Event, Submission, in_order
from tts_jax.system import hosts
from tts_jax.text import limits
from tts_jax.text.tokenizer import Messages

AnyPrompt = str | Messages | Sequence[int] | Mapping[str, Any]
"""Text, messages, token ids, or a record as in a file, which may have settings of its own."""

_OPTIONS_OF_SCORING = {"raw", "system", "thinking", "tools", "chat_template_kwargs"}


class _Samples(Options, frozen=True):
    samples: int | None = Field(ge=1)


class Client:
    """The half of an `Engine` that turns calls into requests for its scheduler."""

    requests: Requests
    scheduler: Scheduler

    @overload
    def generate(self, prompts: Any, *, samples: int, **options: Any) -> list[Result]: ...
    @overload
    def generate(self, prompts: AnyPrompt, **options: Any) -> Result: ...
    @overload
    def generate(self, prompts: Sequence[AnyPrompt], **options: Any) -> list[Result]: ...
    def generate(self, prompts: Any, *, samples: int | None = None, **options: Any) -> Result | list[Result]:
        """Answers a prompt. Given a list of them, or a number of `samples` of each, it returns a list.

        `options` are the fields of `GenerationOptions`, such as `temperature` and `seed`.
        """
        given, count = (
            validated(GenerationOptions, options),
            validated(_Samples, {"samples": samples}).samples,
        )
        records = arguments.records(prompts)
        limits.check_answers(len(records) * (count or 1), f"{len(records)} prompts with {count} samples")
        results = self._results(self.prepare(records, given, count or 1), given)
        return results if arguments.is_many(prompts) or count or results[1:] else results[0]

    def stream(self, prompt: AnyPrompt, **options: Any) -> Stream:
        """Yields the pieces of the text that `generate` would return, and then has its `result`."""
        given = validated(GenerationOptions, options)
        if arguments.is_many(prompt) or (record := arguments.records(prompt)[0]).later_turns:
            raise InputError("stream takes one prompt, of one turn")
        return Stream(self._events(self.prepare([record], given), given))

    def chat(self, messages: Messages = (), **options: Any) -> Chat:
        """Begins a conversation, or goes on with one. `options` are those of `generate`, for every turn."""
        return Chat(self.requests, self.scheduler, validated(GenerationOptions, options), messages)

    def score(self, prompts: Any, continuations: Any, **options: Any) -> list[float] | list[list[float]]:
        """The log-probability of each token of a continuation, which is text or ids, after its prompt.

        Either may be a list, and so is the result then. One prompt serves any number of continuations.
        `options` are those of `generate` that shape a prompt, such as `raw` and `system`.
        """
        if unknown := sorted(options.keys() - _OPTIONS_OF_SCORING):
            raise InputError(f"score takes only {', '.join(sorted(_OPTIONS_OF_SCORING))}, not {unknown[0]!r}")
        given = validated(GenerationOptions, {**options, "echo": True, "max_tokens": 0})
        pairs = arguments.pairs(prompts, continuations)
        requests = hosts.from_leader(lambda: [self.requests.to_score(*pair, given) for pair in pairs])
        scores: list[Any] = [
            (result.prompt_logprobs or [])[request.scored_from :]
            for request, result in zip(requests, self._results(requests, given), strict=True)
        ]
        return scores if arguments.is_many(prompts) or arguments.is_many(continuations) else scores[0]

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

    def _results(self, requests: Sequence[Request], given: GenerationOptions) -> list[Result]:
        with contextlib.closing(self._events(requests, given)) as events:
            return [each for each in in_order(events, Result.or_raise) if isinstance(each, Result)]

    def _events(self, requests: Sequence[Request], given: GenerationOptions) -> Generator[Event]:
        """They are submitted when the first event is asked for."""
        submission = self.scheduler.submit(requests) if given.seed is None else self.submit(requests)
        yield from self.scheduler.follow(submission)
