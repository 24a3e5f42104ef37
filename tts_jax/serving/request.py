"""One answer to generate, with every setting decided."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, UInt32

from tts_jax.errors import InputError, TooLongError, naming, validated
from tts_jax.jobs.prompts import Record
from tts_jax.jobs.results import RARE_SETTINGS
from tts_jax.loading import defaults
from tts_jax.loading.footprint import Budget
from tts_jax.loading.generation_config import GenerationConfig
from tts_jax.loading.pair import Pair
from tts_jax.options import GenerationOptions, SamplingOptions
from tts_jax.text.calls import Toolbox
from tts_jax.text.grammar import Grammars
from tts_jax.text.messages import TokenIds
from tts_jax.text.reasoning import thinking_after
from tts_jax.text.tokenizer import Tokenizer, shared_prefix


class Terms(NamedTuple):
    """What the requests with equal options share. `settings` are reported with each result."""

    options: GenerationOptions
    sampling: Mapping[str, float]
    end_tokens: Sequence[int]
    settings: Mapping[str, Any]
    toolbox: Toolbox | None


class Request(NamedTuple):
    """One turn of one sample of a record.

    Attributes:
        place: The record's position in its call or file.
        replies: The answers to the earlier turns.
        lasting: How many of its tokens a next turn would begin with. Only a recurrent model needs it.
        error: Why it cannot be answered.
        has_own_seed: Its randomness is then that of a lone request, wherever it stands.
        coupled: Whether `coupled` verifies it, whatever the engine's rule is.
        grammar: What its answer must follow.
        scored_from: The first token of the prompt whose log-probability is wanted, if any is.
        earlier_turns: Those that a chat has had, which its record's messages hold.
    """

    record: Record
    place: int
    terms: Terms
    tokens: Int[np.ndarray, " P"]
    max_tokens: int
    sample: int = 0
    replies: tuple[str, ...] = ()
    lasting: int = 0
    error: str | None = None
    has_own_seed: bool = False
    coupled: bool = False
    grammar: str | None = None
    scored_from: int | None = None
    earlier_turns: int = 0

    @property
    def turn(self) -> int:
        return self.earlier_turns + len(self.replies)

    @property
    def is_matched(self) -> bool:
        """A grammar edits the draft, so no rule that needs independent drafts could verify it."""
        return self.coupled or self.grammar is not None

    @property
    def turns_left(self) -> int:
        """This one included."""
        return 1 + len(self.record.later_turns) - len(self.replies)

    @property
    def reach(self) -> int:
        """The most tokens that its row may come to hold."""
        return len(self.tokens) + self.max_tokens

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.terms.settings, "max_tokens": self.max_tokens}

    @property
    def key_data(self) -> UInt32[np.ndarray, " 2"]:
        stream = (0 if self.has_own_seed else self.place, self.sample, *([self.turn] if self.turn else []))
        return np.random.SeedSequence(self.terms.options.seed, spawn_key=stream).generate_state(2)


class Requests:
    """Checks and tokenises records for one pair. It needs no weights."""

    def __init__(self, pair: Pair, tokenizer: Tokenizer, budget: Budget) -> None:
        self._pair, self.tokenizer, self._budget = pair, tokenizer, budget
        self._config = pair.target.model.config
        obeys = pair.options.generation_config == "all"
        with naming(f"generation_config.json of {pair.target.name}"):
            self._generation = GenerationConfig.of(pair.target.generation_config if obeys else {})
        self.end_tokens = sorted(pair.target.end_tokens | tokenizer.end_tokens)
        self.suppressed = self._generation.suppress_tokens
        self.grammars = Grammars(tokenizer.backend, self._config.vocab_size, self.end_tokens, self.suppressed)
        self._latest: tuple[GenerationOptions, Terms] | None = None

    def make(
        self, record: Record, place: int, options: GenerationOptions, replies: tuple[str, ...] = ()
    ) -> Request:
        """The turn that follows `replies`. Later ones are checked too, as if their answers were empty."""
        with naming(record.origin):
            if record.options:
                options = validated(GenerationOptions, {**options.model_dump(), **record.options})
            request = Request(record, place, self._terms(options), np.zeros(0), 0, replies=replies)
            request = self._turn(
                request._replace(has_own_seed="seed" in record.options and record.version > 1)
            )
            if turns := len(record.later_turns) - len(replies):
                self._turn(request._replace(replies=replies + ("",) * turns))
        return request

    def to_score(self, record: Record, continuation: str | TokenIds, options: GenerationOptions) -> Request:
        """Reads a prompt and what follows it, and generates nothing. `options` must have `echo`."""
        with naming(record.origin):
            prompt = self.tokenizer.encode(record.prompt, options, self._config.context_length)
            is_raw = options.raw or not self.tokenizer.has_template
            tokens = TokenIds(prompt + self.tokenizer.continuation(continuation, is_raw))
        bare = GenerationOptions(echo=True, max_tokens=0, seed=0)
        return self.make(Record(tokens, origin=record.origin), 0, bare)._replace(scored_from=len(prompt))

    def after(self, request: Request, reply: str) -> Request | None:
        """The next turn, if there is one. If the answers so far have left it no room, it has an `error`."""
        if request.turns_left == 1:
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
        tokens = np.array(self.tokenizer.encode(prompt, options, context, record.version), np.int32)
        if tokens.max() >= self._config.vocab_size:
            name = self._pair.target.name
            raise InputError(f"the prompt has token {tokens.max()}, for which {name} has no embedding")

        # A cap that was given is kept or refused. The default one gives way to the memory.
        cap = self._generation.cap(len(tokens)) if options.max_tokens is None else options.max_tokens
        reach = min(len(tokens) + cap, context)
        if reach > self._budget.longest_row:
            if shortens and len(tokens) >= self._budget.longest_row:
                raise TooLongError
            if not shortens:
                self._budget.require_room(len(tokens) + 1 if options.max_tokens is None else reach)
            reach = self._budget.longest_row

        lasting = 0
        is_messages = isinstance(prompt, list | tuple) and isinstance(prompt[0], Mapping)
        if self._config.recurrent_layers and is_messages:
            following = self.tokenizer.before_an_answer(prompt, options, record.version)
            lasting = shared_prefix(tokens, following)
        return request._replace(
            tokens=tokens,
            max_tokens=reach - len(tokens),
            lasting=lasting,
            grammar=self._grammar(request.terms, tokens),
            scored_from=1 if options.echo else None,
        )

    def _grammar(self, terms: Terms, prompt: Int[np.ndarray, " P"]) -> str | None:
        if not terms.options.is_constrained:
            return None
        if self._pair.has_own_rule:
            raise InputError(
                "a constrained answer is verified by coupled, so it cannot go with your own rule"
            )
        template = "" if terms.options.raw else self.tokenizer.template
        thinking = thinking_after(self.tokenizer.end_of(prompt), template)
        return self.grammars.write(terms.options, terms.toolbox, thinking)

    def _terms(self, given: GenerationOptions) -> Terms:
        if (latest := self._latest) and latest[0] == given:
            return latest[1]
        target, tokenizer, generation = self._pair.target, self.tokenizer, self._generation
        if (biased := max(given.logit_bias or [0])) >= self._config.vocab_size:
            raise InputError(f"logit_bias has token {biased}, and {target.name} has no such token")
        ends_itself = given.ignore_eos or given.is_constrained
        stop = dict.fromkeys((*given.stop, *(() if ends_itself else generation.stop_strings)))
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
            **options.model_dump(mode="json", include=RARE_SETTINGS, exclude_defaults=True),
            "raw": options.raw or not tokenizer.has_template,
            "suppress_tokens": [*generation.suppress_tokens] or None,
            "chat_template": self._pair.options.chat_template,
            **self._pair.description,
        }
        end_tokens = [] if options.ignore_eos else self.end_tokens
        terms = Terms(options, sampling, end_tokens, settings, Toolbox.of(options, tokenizer.template))
        self._latest = given, terms
        return terms
