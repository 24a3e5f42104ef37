"""Collects a row's tokens into text and statistics."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import tokenizers

from tts_jax.engine.state import Status, StepInfo
from tts_jax.errors import NumericalError
from tts_jax.runtime.request import Request
from tts_jax.text.stream import TextStream


@dataclasses.dataclass
class Stats:
    """Counts are this answer's own. Times are its batch's, up to the end of this answer."""

    prompt_tokens: int
    tokens: int = 0
    rounds: int = 0
    plain_rounds: int = 0
    updates: int = 0
    compile_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    @property
    def acceptance_length(self) -> float:
        """Mean tokens per round, the target's own token included."""
        return self.tokens / self.rounds

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.decode_seconds


@dataclasses.dataclass(frozen=True)
class Result:
    """One answer. An end token is in `token_ids` but not in `text`; nor is a stop string."""

    id: Any
    sample: int
    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: Literal["stop", "length"]
    seed: int
    settings: Mapping[str, Any]
    record: Mapping[str, Any]
    stats: Stats

    def to_dict(self) -> dict[str, Any]:
        """The answer as `--json` prints it."""
        fields = dict(vars(self))
        stats = fields.pop("stats")
        if self.logprobs is None:
            del fields["logprobs"]
        return {**fields, **vars(stats), "acceptance_length": stats.acceptance_length}


class Answer:
    """An answer under way."""

    def __init__(self, request: Request, tokenizer: tokenizers.Tokenizer) -> None:
        self._request = request
        self._stream = TextStream(tokenizer, request.stop)
        self._pieces: list[str] = []
        self._taken = 0
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.stats = Stats(prompt_tokens=len(request.tokens))

    def absorb(self, info: StepInfo, row: int) -> None:
        """Takes in this answer's row of a step, as far as the answer goes."""
        if info.update is not None:
            self.stats.updates += int(info.update.applied[row])
        for tokens, logprobs, count, status in zip(*(field[:, row] for field in info.rounds), strict=True):
            if status == Status.FAILED:
                raise NumericalError(
                    f"the target's logits are not finite after {self.stats.tokens} tokens; "
                    "its weights may be damaged"
                )
            self.stats.rounds += int(count > 0)
            self.stats.plain_rounds += int(count > 0 and len(tokens) == 1)
            for token, logprob in zip(tokens[:count].tolist(), logprobs[:count].tolist(), strict=True):
                self._add(token, logprob)
                if self.finish_reason:
                    self._pieces.append(self._stream.flush())
                    return

    def take_text(self) -> str:
        """The text that has been settled since the last call."""
        fresh, self._taken = self._pieces[self._taken :], len(self._pieces)
        return "".join(fresh)

    def result(self) -> Result:
        request = self._request
        assert self.finish_reason is not None
        return Result(
            id=request.place if request.record.id is None else request.record.id,
            sample=request.sample,
            text="".join(self._pieces),
            token_ids=self._token_ids,
            logprobs=self._logprobs if request.logprobs else None,
            finish_reason=self.finish_reason,
            seed=request.seed,
            settings=request.settings,
            record=request.record.fields,
            stats=self.stats,
        )

    def _add(self, token: int, logprob: float) -> None:
        self._token_ids.append(token)
        self._logprobs.append(logprob)
        self.stats.tokens += 1
        is_end = token in self._request.end_tokens
        if not is_end:
            self._pieces.append(self._stream.push(token))
        if is_end or self._stream.stopped:
            self.finish_reason = "stop"
        elif self.stats.tokens == self._request.max_tokens:
            self.finish_reason = "length"
