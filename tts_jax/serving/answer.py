"""Collects a row's tokens into text and statistics."""

import dataclasses
import functools
import itertools
import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from tts_jax.decoding.logprobs import Likeliest
from tts_jax.errors import Error, InputError, NumericalError
from tts_jax.serving.request import Request, Requests
from tts_jax.serving.scores import Alternatives, Scores
from tts_jax.system.storage import digest
from tts_jax.text.call_formats import Call
from tts_jax.text.stream import TextStream

FinishReason = Literal["stop", "length", "tool_calls", "error"]

# A result in JSON has these keys only if they have a value.
_OPTIONAL = ("error", "tool_calls", "prompt_token_ids")
_LOGPROBS = ("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs")
# Mistral's templates take no other length.
_LENGTH_OF_A_CALLS_ID = 9


@dataclasses.dataclass
class Stats:
    """One answer's counts and times.

    Attributes:
        cached_tokens: Those of the prompt that were not read again.
        round_sizes: The tokens of each round.
        decode_seconds: Is shared with the other rows of its batch, and leaves out their prefill.
    """

    prompt_tokens: int
    tokens: int = 0
    rounds: int = 0
    plain_rounds: int = 0
    updates: int = 0
    compile_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    cached_tokens: int = 0
    round_sizes: list[int] = dataclasses.field(default_factory=list, repr=False)

    @property
    def acceptance_length(self) -> float:
        """Mean tokens per round, the target's own token included."""
        return self.tokens / max(self.rounds, 1)

    @property
    def acceptance_by_position(self) -> list[float]:
        """Over the rounds that begin in each stretch of 256 tokens."""
        starts = itertools.accumulate(self.round_sizes, initial=0)
        stretches = itertools.groupby(
            zip(starts, self.round_sizes, strict=False), lambda each: each[0] // 256
        )
        return [statistics.fmean(size for _, size in rounds) for _, rounds in stretches]

    @property
    def tokens_per_second(self) -> float:
        return self.tokens and self.tokens / self.decode_seconds

    def count_round(self, tokens: int, plain: bool) -> None:
        self.round_sizes.append(tokens)
        self.tokens, self.rounds, self.plain_rounds = (
            self.tokens + tokens,
            self.rounds + 1,
            self.plain_rounds + plain,
        )


@dataclasses.dataclass(frozen=True)
class Result:
    """One answer. An end token is in `token_ids` but not in `text`; nor is a stop string.

    `reasoning` and `answer` are the two parts of a thinking model's text. For any other, they are
    None and the text. `error` says why there is no answer, if `finish_reason` is "error".
    `tool_calls` are in OpenAI's form; they are in `text` as they were written, and not in `answer`.
    The prompt's ids and log-probabilities come with `echo`, and have None for the first token.
    """

    id: Any
    place: int
    sample: int
    turn: int
    text: str
    reasoning: str | None
    answer: str
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason
    seed: int
    settings: Mapping[str, Any]
    record: Mapping[str, Any]
    stats: Stats
    error: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    top_logprobs: list[Alternatives] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[Alternatives | None] | None = None
    error_type: type[Error] = dataclasses.field(default=NumericalError, repr=False)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to a conversation."""
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return {"role": "assistant", "content": self.answer, **calls}

    def or_raise(self) -> Self:
        if self.error:
            raise self.error_type(self.error)
        return self

    def to_dict(self) -> dict[str, Any]:
        """The answer as `--json` prints it."""
        fields = vars(self) | vars(self.stats)
        del fields["stats"], fields["round_sizes"], fields["error_type"]
        fields = {key: x for key, x in fields.items() if x is not None or key not in _OPTIONAL + _LOGPROBS}
        for key in fields.keys() & {"id", "record", *_LOGPROBS}:
            # JSON has no NaN and no infinity.
            fields[key] = json.loads(json.dumps(fields[key], default=str), parse_constant=lambda name: None)
        by_position = [round(length, 3) for length in self.stats.acceptance_by_position]
        return fields | {
            "acceptance_length": self.stats.acceptance_length,
            "acceptance_by_position": by_position,
        }


class Answer:
    """An answer under way.

    Attributes:
        matcher: Its place in its grammar, if it has one.
    """

    def __init__(self, request: Request, maker: Requests) -> None:
        self.request, self._maker, options = request, maker, request.terms.options
        end_of_prompt = maker.tokenizer.end_of(request.tokens)
        self.stream = TextStream(maker.tokenizer.backend, options.stop, end_of_prompt, request.terms.toolbox)
        self.matcher = maker.grammars.start(request.grammar) if request.grammar else None
        self._pieces: list[str] = []
        self._scores = Scores(options.top_logprobs)
        self.forget_prompt_scores()
        self._error: Error | None = InputError(request.error) if request.error else None
        self._has_failed = False
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = "error" if request.error else None
        self.stats = Stats(prompt_tokens=len(request.tokens))

    @property
    def unscored(self) -> range:
        """The places in the prompt whose log-probabilities are wanted and are yet to come."""
        wanted = self.request.scored_from is not None
        return range(len(self.prompt_scores), len(self.request.tokens) if wanted else 0)

    def forget_prompt_scores(self) -> None:
        request = self.request
        self.prompt_scores = Scores(request.terms.options.top_logprobs, first=request.scored_from or 0)

    def absorb(
        self, tokens: Sequence[int], logprobs: Sequence[float], likeliest: Likeliest | None, plain: bool
    ) -> int:
        """Takes in a round's tokens as far as the answer goes, and returns how many that is."""
        for token in tokens:
            if not self.finish_reason:
                self._add(token)
        self.stats.count_round(added := len(self.token_ids) - self.stats.tokens, plain)
        self._scores.extend(logprobs[:added], likeliest)
        if self.finish_reason:
            self._pieces.append(self.stream.flush())
        return added

    def fail(self, error: Error) -> None:
        self.finish_reason, self._error, self._has_failed = "error", error, True
        self._pieces.append(self.stream.flush())

    def followed_by(self, request: Request) -> "Answer":
        """The next turn's. A conversation cannot go on from an answer that has failed."""
        following = Answer(request, self._maker)
        if self._has_failed:
            following.fail(NumericalError("an earlier turn has failed"))
        return following

    def as_tool_call(self, call: Call, index: int) -> dict[str, Any]:
        """In OpenAI's form. Its id follows from the seed, as its text does."""
        own = digest((self.request.key_data.tolist(), len(self.request.tokens), index, call))
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return {"id": own[:_LENGTH_OF_A_CALLS_ID], "type": "function", "function": function}

    @functools.cached_property
    def result(self) -> Result:
        request, options, text = self.request, self.request.terms.options, "".join(self._pieces)
        assert self.finish_reason is not None
        assert options.seed is not None
        reasoning, answer, calls = self.stream.parts()
        scored = None if request.scored_from is None else self.prompt_scores
        return Result(
            id=request.place if request.record.id is None else request.record.id,
            place=request.place,
            sample=request.sample,
            turn=request.turn,
            text=text,
            reasoning=reasoning,
            answer=answer,
            token_ids=self.token_ids,
            logprobs=self._scores.logprobs if options.logprobs or options.top_logprobs else None,
            finish_reason="tool_calls" if calls and self.finish_reason == "stop" else self.finish_reason,
            seed=options.seed,
            settings=request.settings,
            record=request.record.fields,
            stats=self.stats,
            error=str(self._error) if self._error else None,
            error_type=type(self._error) if self._error else NumericalError,
            tool_calls=[*map(self.as_tool_call, calls, itertools.count())] or None,
            top_logprobs=self._scores.likeliest,
            prompt_token_ids=request.tokens.tolist() if scored else None,
            prompt_logprobs=scored.logprobs if scored else None,
            prompt_top_logprobs=scored.likeliest if scored else None,
        )

    def _add(self, token: int) -> None:
        if self.matcher:
            self.matcher.advance(token)
            if fault := self.matcher.fault:
                self.fail(InputError(f"the grammar cannot go on after {len(self.token_ids)} tokens: {fault}"))
                return
        self.token_ids.append(token)
        is_end = token in self.request.terms.end_tokens
        if not is_end:
            self._pieces.append(self.stream.push(token))
        if is_end or self.stream.stopped:
            self.finish_reason = "stop"
        elif len(self.token_ids) == self.request.max_tokens:
            self.finish_reason = "length"
