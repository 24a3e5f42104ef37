"""Collects a row's tokens into text and statistics."""

import dataclasses
import functools
import itertools
import json
import statistics
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import tokenizers

from tts_jax.decoding.state import Status, StepInfo
from tts_jax.errors import NumericalError
from tts_jax.serving.request import Request
from tts_jax.text.stream import TextStream, split_reasoning

FinishReason = Literal["stop", "length", "error"]


class Clocks(NamedTuple):
    """Three clocks, of which one runs at a time."""

    compile_seconds: float
    prefill_seconds: float
    decode_seconds: float


@dataclasses.dataclass
class Stats:
    """One answer's counts, and the times from the start of its prefill to its end.

    Attributes:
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
        self._stream = TextStream(tokenizer, request.terms.options.stop)
        self._pieces: list[str] = []
        self._taken = 0
        self._logprobs: list[float] = []
        self._began = Clocks(0, 0, 0)
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = "error" if request.error else None
        self.stats = Stats(prompt_tokens=len(request.tokens))

    def begin(self, before_prefill: Clocks, after_prefill: Clocks) -> None:
        self._began = before_prefill
        self.stats.prefill_seconds = after_prefill.prefill_seconds - before_prefill.prefill_seconds

    def absorb(self, info: StepInfo, row: int, now: Clocks) -> None:
        """Takes in this answer's row of a step, as far as the answer goes."""
        stats = self.stats
        stats.compile_seconds = now.compile_seconds - self._began.compile_seconds
        stats.decode_seconds = now.decode_seconds - self._began.decode_seconds
        if info.update is not None:
            stats.updates += int(info.update.applied[row])
        for tokens, logprobs, count, status in zip(*(field[:, row] for field in info.rounds), strict=True):
            if status == Status.FAILED:
                raise NumericalError(
                    f"the target's logits are not finite after {stats.tokens} tokens; "
                    "its weights may be damaged"
                )
            for token, logprob in zip(tokens[:count].tolist(), logprobs[:count].tolist(), strict=True):
                if not self.finish_reason:
                    self._add(token, logprob)
            if added := len(self.token_ids) - stats.tokens:
                stats.count_round(added, plain=len(tokens) == 1)
            if self.finish_reason:
                self._pieces.append(self._stream.flush())
                return

    def take_text(self) -> str:
        """The text that has been settled since the last call."""
        fresh, self._taken = self._pieces[self._taken :], len(self._pieces)
        return "".join(fresh)

    @functools.cached_property
    def result(self) -> Result:
        request, options, text = self.request, self.request.terms.options, "".join(self._pieces)
        assert self.finish_reason is not None
        assert options.seed is not None
        end_of_prompt = self._tokenizer.decode(request.tokens[-8:].tolist(), skip_special_tokens=False)
        reasoning, answer = split_reasoning(end_of_prompt, self._stream.with_reasoning_tags())
        return Result(
            id=request.place if request.record.id is None else request.record.id,
            place=request.place,
            sample=request.sample,
            turn=request.turn,
            text=text,
            reasoning=reasoning,
            answer=text if reasoning is None else answer,
            token_ids=self.token_ids,
            logprobs=self._logprobs if options.logprobs else None,
            finish_reason=self.finish_reason,
            seed=options.seed,
            settings=request.settings,
            record=request.record.fields,
            stats=self.stats,
            error=request.error,
        )

    def _add(self, token: int, logprob: float) -> None:
        self.token_ids.append(token)
        self._logprobs.append(logprob)
        is_end = token in self.request.terms.end_tokens
        if not is_end:
            self._pieces.append(self._stream.push(token))
        if is_end or self._stream.stopped:
            self.finish_reason = "stop"
        elif len(self.token_ids) == self.request.max_tokens:
            self.finish_reason = "length"
