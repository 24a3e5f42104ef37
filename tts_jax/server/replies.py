"""Events and results in OpenAI's forms, whole or in chunks."""

import abc
import collections
import itertools
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from tts_jax.serving.answer import Result
from tts_jax.serving.submission import Event
from tts_jax.text.stream import Piece

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class Reply(abc.ABC):
    """The reply to one HTTP request. `spell` gives a token's bytes.

    Attributes:
        results: Of the choices that have ended, by their index.
    """

    prefix: ClassVar[str]
    kind: ClassVar[str]
    kind_of_chunk: ClassVar[str]

    def __init__(self, model: str, spell: Callable[[int], bytes]) -> None:
        self._spell = spell
        self._header = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self.results: dict[int, Result] = {}

    def record(self, events: Iterable[Event]) -> None:
        self.results |= {event.index: event.result for event in events if event.result}

    def whole(self) -> Json:
        choices = [
            self._choice(index, self._content(result), result)
            for index, result in sorted(self.results.items())
        ]
        return {**self._header, "object": self.kind, "choices": choices, "usage": self._usage()}

    def opening_chunks(self, choices: int) -> list[Json]:
        return []

    def chunks(self, events: Iterable[Event]) -> list[Json]:
        """One for each choice that has news, however many events it has. They must have been recorded."""
        pieces, chunks = collections.defaultdict(list), []
        for event in events:
            pieces[event.index].append(event.piece)
        for index, each in pieces.items():
            addition = self._addition(Piece(*map("".join, zip(*each, strict=True))))
            if (result := self.results.get(index)) or any(addition.values()):
                chunks.append(self._chunk([self._choice(index, addition, result)]))
        return chunks

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    @abc.abstractmethod
    def _content(self, result: Result) -> Json: ...

    @abc.abstractmethod
    def _addition(self, piece: Piece) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, tokens: Sequence[bytes], logprobs: Sequence[float]) -> Json: ...

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._header, "object": self.kind_of_chunk, "choices": choices}

    def _choice(self, index: int, content: Json, result: Result | None) -> Json:
        logprobs = None
        if result and result.logprobs is not None:
            finite = [max(_LOWEST_LOGPROB, each) for each in result.logprobs]
            logprobs = self._logprobs([*map(self._spell, result.token_ids)], finite)
        return {
            "index": index,
            **content,
            "logprobs": logprobs,
            "finish_reason": result and result.finish_reason,
        }

    def _usage(self) -> Json:
        """A prompt counts once, however many samples it has."""
        prompts = [result.stats for result in self.results.values() if result.sample == 0]
        read = sum(stats.prompt_tokens for stats in prompts)
        written = sum(result.stats.tokens for result in self.results.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in prompts)},
        }


class ChatReply(Reply):
    prefix, kind, kind_of_chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self, choices: int) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([self._choice(index, opening, None)]) for index in range(choices)]

    def _content(self, result: Result) -> Json:
        return {"message": {"role": "assistant", "content": result.answer, "reasoning": result.reasoning}}

    def _addition(self, piece: Piece) -> Json:
        parts = {"reasoning": piece.reasoning, "content": piece.answer}
        return {"delta": {name: text for name, text in parts.items() if text}}

    def _logprobs(self, tokens: Sequence[bytes], logprobs: Sequence[float]) -> Json:
        content = [
            {
                "token": token.decode(errors="replace"),
                "logprob": logprob,
                "bytes": [*token],
                "top_logprobs": [],
            }
            for token, logprob in zip(tokens, logprobs, strict=True)
        ]
        return {"content": content}


class CompletionReply(Reply):
    prefix, kind, kind_of_chunk = "cmpl", "text_completion", "text_completion"

    def _content(self, result: Result) -> Json:
        return {"text": result.text}

    def _addition(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, tokens: Sequence[bytes], logprobs: Sequence[float]) -> Json:
        texts = [token.decode(errors="replace") for token in tokens]
        return {
            "tokens": texts,
            "token_logprobs": logprobs,
            "top_logprobs": [{text: logprob} for text, logprob in zip(texts, logprobs, strict=True)],
            "text_offset": [*itertools.accumulate(map(len, texts), initial=0)][:-1],
        }
