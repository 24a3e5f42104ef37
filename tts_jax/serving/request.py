"""One answer to generate, with every setting decided."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, UInt32

from tts_jax.core.sampling import Sampling
from tts_jax.core.tree import NO_TOKEN
from tts_jax.errors import InputError, TooLongError, naming, validated
from tts_jax.jobs.prompts import Record
from tts_jax.loading import buckets, defaults
from tts_jax.loading.footprint import Budget
from tts_jax.loading.generation_config import GenerationConfig
from tts_jax.loading.pair import Pair
from tts_jax.options import GenerationOptions, SamplingOptions
from tts_jax.text.tokenizer import Tokenizer, shared_prefix


class Terms(NamedTuple):
    """What the requests with equal options share. `settings` are reported with each result."""

    options: GenerationOptions
    sampling: Mapping[str, float]
    end_tokens: Sequence[int]
    settings: Mapping[str, Any]
    suppressed: Sequence[int] = ()


class Request(NamedTuple):
    """One turn of one sample of a record.

    Attributes:
        place: The record's position in its call or file.
        reach: The most tokens that its row may come to hold, by the end of its last turn.
        replies: The answers to the earlier turns.
        lasting: How many of its tokens the next turn will begin with; 0 if none will follow.
        error: Why it cannot be answered.
        has_own_seed: Its randomness is then that of a lone request, wherever it stands.
        coupled: Whether `coupled` verifies it, whatever the engine's rule is.
    """

    record: Record
    place: int
    terms: Terms
    tokens: Int[np.ndarray, " P"]
    max_tokens: int
    reach: int
    sample: int = 0
    replies: tuple[str, ...] = ()
    lasting: int = 0
    error: str | None = None
    has_own_seed: bool = False
    coupled: bool = False

    @property
    def turn(self) -> int:
        return len(self.replies)

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.terms.settings, "max_tokens": self.max_tokens}

    @property
    def key_data(self) -> UInt32[np.ndarray, "1 2"]:
        stream = (0 if self.has_own_seed else self.place, self.sample, *([self.turn] if self.turn else []))
        return np.random.SeedSequence(self.terms.options.seed, spawn_key=stream).generate_state(2)[None]

    @property
    def sampling(self) -> Sampling:
        """For one row. A filter that is off is left out, and so costs nothing."""
        values, ends = self.terms.sampling, self.terms.end_tokens
        columns: dict[str, Any] = {
            name: np.array([values[name]], np.int32 if name == "top_k" else np.float32)
            for name, off in defaults.SAMPLING.items()
            if name == "temperature" or values[name] != off
        }
        if self.terms.suppressed:
            columns["suppressed"] = np.array([self.terms.suppressed], np.int32)
        end_tokens = np.array([[*ends, *[NO_TOKEN] * (8 - len(ends))]], np.int32)
        return Sampling(
            max_tokens=np.array([self.max_tokens], np.int32), end_tokens=end_tokens, **columns
        ).shortlisted()


class Requests:
    """Checks and tokenises records for one pair. It needs no weights."""

    def __init__(self, pair: Pair, tokenizer: Tokenizer, budget: Budget) -> None:
        self._pair, self._tokenizer, self._budget = pair, tokenizer, budget
        self._config = pair.target.model.config
        obeys = pair.options.generation_config == "all"
        with naming(f"generation_config.json of {pair.target.name}"):
            self._generation = GenerationConfig.of(pair.target.generation_config if obeys else {})
        self._latest: tuple[GenerationOptions, Terms] | None = None

    def make(
        self, record: Record, place: int, options: GenerationOptions, replies: tuple[str, ...] = ()
    ) -> Request:
        """The turn that follows `replies`. Later ones are checked too, as if their answers were empty."""
        with naming(record.origin):
            if record.options:
                options = validated(GenerationOptions, {**options.model_dump(), **record.options})
            request = Request(record, place, self._terms(options), np.zeros(0), 0, 0, replies=replies)
            request = self._turn(
                request._replace(has_own_seed="seed" in record.options and record.version > 1)
            )
            if turns := len(record.later_turns) - len(replies):
                last = self._turn(request._replace(replies=replies + ("",) * turns))
                reach = min(last.reach + turns * request.max_tokens, self._longest_row)
                request = request._replace(reach=reach)
        return request

    def after(self, request: Request, reply: str) -> Request | None:
        """The next turn, if there is one. If the answers so far have left it no room, it has an `error`."""
        if request.turn == len(request.record.later_turns):
            return None
        request = request._replace(replies=(*request.replies, reply))
        try:
            return self._turn(request, shortens=True)
        except TooLongError:
            error = "the earlier turns have left no room for an answer; give a lower max_tokens"
        except InputError as refusal:
            error = str(refusal)
        return request._replace(tokens=request.tokens[:0], max_tokens=0, error=error)

    def _turn(self, request: Request, shortens: bool = False) -> Request:
        record, options, context = request.record, request.terms.options, self._config.context_length
        prompt = record.conversation(request.replies)
        tokens = np.array(self._tokenizer.encode(prompt, options, context, record.version), np.int32)
        if tokens.max() >= self._config.vocab_size:
            name = self._pair.target.name
            raise InputError(f"the prompt has token {tokens.max()}, for which {name} has no embedding")

        # A cap that was given is kept or refused. The default one gives way to the memory.
        reach = min(len(tokens) + (options.max_tokens or self._generation.cap(len(tokens))), context)
        if reach > self._longest_row:
            if shortens and len(tokens) >= self._longest_row:
                raise TooLongError
            if not shortens:
                self._budget.require(1, buckets.holding(reach if options.max_tokens else len(tokens) + 1))
            reach = self._longest_row

        lasting = 0
        if self._config.recurrent_layers and (record.goes_on or request.turn < len(record.later_turns)):
            following = self._tokenizer.before_an_answer(prompt, options, record.version)
            lasting = shared_prefix(tokens, following)
        return request._replace(
            tokens=tokens, max_tokens=reach - len(tokens), reach=max(reach, request.reach), lasting=lasting
        )

    @functools.cached_property
    def _longest_row(self) -> int:
        return self._budget.longest_row()

    def _terms(self, given: GenerationOptions) -> Terms:
        if (latest := self._latest) and latest[0] == given:
            return latest[1]
        target, tokenizer, generation = self._pair.target, self._tokenizer, self._generation
        stop = dict.fromkeys((*given.stop, *(() if given.ignore_eos else generation.stop_strings)))
        options = given.model_copy(update={"stop": tuple(stop)})
        sampling = {
            **defaults.SAMPLING,
            **target.sampling.model_dump(exclude_none=True),
            **options.model_dump(include=set(SamplingOptions.model_fields), exclude_none=True),
        }
        settings = {
            **sampling,
            **options.model_dump(
                mode="json", include={"stop", "ignore_eos", "system", "thinking", "logprobs"}
            ),
            "raw": options.raw or not tokenizer.has_template,
            "suppress_tokens": [*generation.suppress_tokens] or None,
            "chat_template": self._pair.options.chat_template,
            **self._pair.description,
        }
        end_tokens = [] if options.ignore_eos else sorted(target.end_tokens | tokenizer.end_tokens)
        terms = Terms(options, sampling, end_tokens, settings, generation.suppress_tokens)
        self._latest = given, terms
        return terms
