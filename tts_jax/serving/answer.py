"""Collects a row's tokens into text and statistics."""

import dataclasses
import functools
import itertools
import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import tokenizers

from tts_jax.errors import NumericalError
from tts_jax.serving.request import Request
from tts_jax.text.stream import TextStream

FinishReason = Literal["stop", "length", "error"]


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

    def or_raise(self) -> Self:
        """For a first turn, which can fail in only one way."""
        if self.error:
            raise NumericalError(self.error)
        return self

    def to_dict(self) -> dict[str, Any]:
        """The answer as `--json` prints it."""
        fields = vars(self) | vars(self.stats)
        del fields["stats"], fields["round_sizes"]
        fields = {key: x for key, x in fields.items() if x is not None or key not in ("logprobs", "error")}
        for key in fields.keys() & {"id", "record", "logprobs"}:
            # JSON has no NaN and no infinity.
            fields[key] = json.loads(json.dumps(fields[key], default=str), parse_constant=lambda name: None)
        by_position = [round(length, 3) for length in self.stats.acceptance_by_position]
        return fields | {
            "acceptance_length": self.stats.acceptance_length,
            "acceptance_by_position": by_position,
        }


class Answer:
    """An answer under way."""

    def __init__(self, request: Request, tokenizer: tokenizers.Tokenizer) -> None:
        self.request, self._tokenizer = request, tokenizer
        end_of_prompt = tokenizer.decode(request.tokens[-8:].tolist(), skip_special_tokens=False)
        self.stream = TextStream(tokenizer, request.terms.options.stop, end_of_prompt)
        self._pieces: list[str] = []
        self._logprobs: list[float] = []
        self._error, self._has_failed = request.error, False
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = "error" if request.error else None
        self.stats = Stats(prompt_tokens=len(request.tokens))

    def absorb(self, tokens: Sequence[int], logprobs: Sequence[float], plain: bool) -> int:
        """Takes in a round's tokens as far as the answer goes, and returns how many that is."""
        for token, logprob in zip(tokens, logprobs, strict=True):
            if not self.finish_reason:
                self._add(token, logprob)
        self.stats.count_round(added := len(self.token_ids) - self.stats.tokens, plain)
        if self.finish_reason:
            self._pieces.append(self.stream.flush())
        return added

    def fail(self, cause: str) -> None:
        self.finish_reason, self._error, self._has_failed = "error", cause, True
        self._pieces.append(self.stream.flush())

    def followed_by(self, request: Request) -> "Answer":
        """The next turn's. A conversation cannot go on from an answer that has failed."""
        following = Answer(request, self._tokenizer)
        if self._has_failed:
            following.fail("an earlier turn has failed")
        return following

    @functools.cached_property
    def result(self) -> Result:
        request, options, text = self.request, self.request.terms.options, "".join(self._pieces)
        assert self.finish_reason is not None
        assert options.seed is not None
        reasoning, answer = self.stream.parts()
        return Result(
            id=request.place if request.record.id is None else request.record.id,
            place=request.place,
            sample=request.sample,
            turn=request.turn,
            text=text,
            reasoning=reasoning,
            answer=answer,
            token_ids=self.token_ids,
            logprobs=self._logprobs if options.logprobs else None,
            finish_reason=self.finish_reason,
            seed=options.seed,
            settings=request.settings,
            record=request.record.fields,
            stats=self.stats,
            error=self._error,
        )

    def _add(self, token: int, logprob: float) -> None:
        self.token_ids.append(token)
        self._logprobs.append(logprob)
        is_end = token in self.request.terms.end_tokens
        if not is_end:
            self._pieces.append(self.stream.push(token))
        if is_end or self.stream.stopped:
            self.finish_reason = "stop"
        elif len(self.token_ids) == self.request.max_tokens:
            self.finish_reason = "length"
