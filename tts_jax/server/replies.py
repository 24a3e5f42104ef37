"""Events and results in OpenAI's forms, whole or in chunks."""

import abc
import collections
import itertools
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from tts_jax.serving.answer import Result
from tts_jax.serving.scores import Alternatives
from tts_jax.serving.submission import Event

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class _Scored(NamedTuple):
    """A token's bytes, its log-probability, and the likeliest tokens in its place."""

    spelling: bytes
    logprob: float | None
    likeliest: Sequence["_Scored"] = ()

    @property
    def text(self) -> str:
        return self.spelling.decode(errors="replace")


class Reply(abc.ABC):
    """The reply to one HTTP request. `spell` gives a token's bytes, and `detokenize` the text of several.

    Attributes:
        results: Of the choices that have ended, by their index.
    """

    prefix: ClassVar[str]
    kind: ClassVar[str]
    kind_of_chunk: ClassVar[str]

    def __init__(
        self, model: str, spell: Callable[[int], bytes], detokenize: Callable[[Sequence[int]], str]
    ) -> None:
        self._spell, self._detokenize = spell, detokenize
        self._header = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self.results: dict[int, Result] = {}
        # For each choice of a stream: the calls that have been sent, or whether its prompt has been.
        self._sent = collections.Counter[int]()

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
        news, chunks = collections.defaultdict(list), []
        for event in events:
            news[event.index].append(event)
        for index, each in news.items():
            addition = self._addition(each)
            if (result := self.results.get(index)) or any(addition.values()):
                chunks.append(self._chunk([self._choice(index, addition, result)]))
        return chunks

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    @abc.abstractmethod
    def _content(self, result: Result) -> Json: ...

    @abc.abstractmethod
    def _addition(self, events: Sequence[Event]) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, tokens: Sequence[_Scored]) -> Json: ...

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._header, "object": self.kind_of_chunk, "choices": choices}

    def _choice(self, index: int, content: Json, result: Result | None) -> Json:
        logprobs = None
        if result and result.logprobs is not None:
            echoed = self._scored(result.prompt_token_ids, result.prompt_logprobs, result.prompt_top_logprobs)
            logprobs = self._logprobs(
                echoed + self._scored(result.token_ids, result.logprobs, result.top_logprobs)
            )
        return {
            "index": index,
            **content,
            "logprobs": logprobs,
            "finish_reason": result and result.finish_reason,
        }

    def _scored(self, tokens: Any, logprobs: Any, likeliest: Any) -> list[_Scored]:
        def one(token: int, logprob: float | None, others: Alternatives | None = None) -> _Scored:
            listed = [one(each["id"], each["logprob"]) for each in others or ()]
            return _Scored(self._spell(token), logprob and max(_LOWEST_LOGPROB, logprob), listed)

        return [*map(one, tokens or (), logprobs or (), likeliest or itertools.repeat(None))]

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
        content = result.answer or (None if result.tool_calls else "")
        return {"message": result.message | {"content": content, "reasoning": result.reasoning}}

    def _addition(self, events: Sequence[Event]) -> Json:
        index, answer = events[0].index, events[0].answer
        numbered = enumerate((call for each in events for call in each.piece.calls), self._sent[index])
        parts = {
            "reasoning": "".join(each.piece.reasoning for each in events),
            "content": "".join(each.piece.answer for each in events),
            "tool_calls": [{"index": place, **answer.as_tool_call(call, place)} for place, call in numbered],
        }
        self._sent[index] += len(parts["tool_calls"])
        return {"delta": {name: part for name, part in parts.items() if part}}

    def _logprobs(self, tokens: Sequence[_Scored]) -> Json:
        def entry(token: _Scored) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": [*token.spelling]}

        return {"content": [entry(each) | {"top_logprobs": [*map(entry, each.likeliest)]} for each in tokens]}


class CompletionReply(Reply):
    prefix, kind, kind_of_chunk = "cmpl", "text_completion", "text_completion"

    def _content(self, result: Result) -> Json:
        return {"text": self._detokenize(result.prompt_token_ids or []) + result.text}

    def _addition(self, events: Sequence[Event]) -> Json:
        index, request = events[0].index, events[0].answer.request
        echoes = request.terms.options.echo and not self._sent[index]
        self._sent[index] = 1
        prompt = self._detokenize(request.tokens.tolist()) if echoes else ""
        return {"text": prompt + "".join(each.piece.text for each in events)}

    def _logprobs(self, tokens: Sequence[_Scored]) -> Json:
        def likeliest(token: _Scored) -> Json | None:
            """Parts of characters have the same text, which then stands for the likeliest of them."""
            listed: Json = {}
            for each in (*token.likeliest, token):
                listed.setdefault(each.text, each.logprob)
            return None if token.logprob is None else listed

        texts = [token.text for token in tokens]
        return {
            "tokens": texts,
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [*map(likeliest, tokens)],
            "text_offset": [*itertools.accumulate(map(len, texts), initial=0)][:-1],
        }
