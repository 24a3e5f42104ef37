"""Has the target write texts to train on. The scheduler would drop their labels, so it is not used."""

import itertools
import time
from collections.abc import Generator, Iterator, Sequence
from importlib import resources

import jax
import numpy as np

from tts_jax.api import Engine
from tts_jax.distill.labels import Labels, Teacher
from tts_jax.distill.texts import Text, within
from tts_jax.errors import InputError, NumericalError
from tts_jax.jobs.prompts import Record
from tts_jax.options import DistillOptions, GenerationOptions
from tts_jax.serving.answer import Answer
from tts_jax.serving.request import Request
from tts_jax.text.tokenizer import shared_prefix

_LONGEST_OWN_PROMPT = 64
_FEWEST_TOKENS = 8

type _Reading[Result] = Generator[tuple[int, int], Labels, Result]
"""Yields a token and its position, and is sent their labels."""


class _Row:
    """The tokens that one row of the KV cache holds, and their labels."""

    def __init__(self, can_rewind: bool) -> None:
        self.tokens: list[int] = []
        self._labels: list[Labels] = []
        self._can_rewind = can_rewind

    def begin(self, tokens: Sequence[int]) -> _Reading[None]:
        """Keeps the start of the last text if it is the same, as that of a chat template is."""
        shared = shared_prefix(self.tokens, tokens) if self._can_rewind else 0
        del self.tokens[shared:], self._labels[shared:]
        yield from self.read(tokens[shared:])

    def read(self, tokens: Sequence[int]) -> _Reading[None]:
        for token in tokens:
            self._labels.append((yield token, len(self.tokens)))
            self.tokens.append(token)

    def sample(self, temperature: float, rng: np.random.Generator) -> int:
        """From among the likeliest tokens, which are all that a label holds."""
        tokens, probs = map(np.asarray, self._labels[-1].target)
        if not np.isfinite(probs).all():
            raise NumericalError("the target's logits are not finite; try --dtype float32")
        with np.errstate(divide="ignore"):
            return int(tokens[np.argmax(np.log(probs[:-1]) + temperature * rng.gumbel(size=len(tokens)))])

    def labels(self) -> Labels:
        return jax.tree.map(lambda *each: np.stack(each), *self._labels)


class Writer:
    """Goes round `requests` with new samples. With none, the target writes the prompts too."""

    def __init__(self, engine: Engine, requests: Sequence[Request] | None, options: DistillOptions) -> None:
        self._engine, self._requests, self._options = engine, requests, options
        if requests:
            self._order = np.random.default_rng(options.seed).permutation(len(requests)).tolist()
            return
        self._before, self._after = engine.tokenizer.around_a_prompt()
        self._longest = min(_LONGEST_OWN_PROMPT, (options.length - len(self._before) - len(self._after)) // 2)
        if self._longest < 1:
            raise InputError(f"the chat template alone fills --length {options.length}; raise it")
        sampling = GenerationOptions(temperature=options.temperature, max_tokens=1)
        (self._like,) = engine.prepare([Record("?")], sampling)
        self._openings = resources.files(__package__).joinpath("openings.txt").read_text().splitlines()

    def write(self, teacher: Teacher, first: int, deadline: float) -> Iterator[tuple[Text, Labels]]:
        """Yields texts as they end, from conversation `first` on. The deadline cuts the last ones short."""
        engine, options, limit = self._engine, self._options, self._options.answers
        size = engine.batch_size
        while size > engine.budget.shards and not engine.budget.fits(size, options.length):
            size //= 2
        numbers = iter(range(first, limit) if limit else itertools.count(first))
        ended: list[tuple[Text, Labels]] = []

        def fill(row: _Row) -> _Reading[None]:
            for number in numbers:
                # With `first` in the seed, a resumed run repeats no text that ended out of turn.
                rng = np.random.default_rng([options.seed, first, number])
                yield from self._converse(row, number, rng, deadline, ended)
                if time.monotonic() > deadline:
                    return

        tensors, can_rewind = engine.weights.target, not teacher.model.config.recurrent_layers
        cache = teacher.model.empty_cache(tensors, size, options.length)
        rows = [fill(_Row(can_rewind)) for _ in range(size)]
        wanted = [next(row, None) for row in rows]
        while any(wanted):
            tokens, positions = np.array([each or (0, -1) for each in wanted], np.int32).T
            cache, labels = teacher.advance(tensors, cache, tokens, positions)
            leaves, structure = jax.tree.flatten(jax.device_get(labels))
            for place, row in enumerate(rows):
                try:
                    wanted[place] = row.send(jax.tree.unflatten(structure, [x[place].copy() for x in leaves]))
                except StopIteration:
                    wanted[place] = None
            yield from ended
            ended.clear()

    def _converse(
        self,
        row: _Row,
        number: int,
        rng: np.random.Generator,
        deadline: float,
        ended: list[tuple[Text, Labels]],
    ) -> _Reading[None]:
        """Adds a text to `ended` for each turn that has room."""
        request: Request | None
        if self._requests:
            request = self._requests[self._order[number % len(self._requests)]]
        else:
            request = yield from self._own_prompt(row, rng)
        while request and (request := within(request, self._options.length)):
            answer = Answer(_unconstrained(request), self._engine.requests)
            yield from row.begin(request.tokens.tolist())
            while not answer.finish_reason:
                token = row.sample(request.terms.sampling["temperature"], rng)
                answer.absorb([token], [0.0], None, plain=True)
                yield from row.read([token])
                if len(answer.token_ids) >= _FEWEST_TOKENS and time.monotonic() > deadline:
                    break
            # A prompt that the target wrote is as much its own text as the answer is.
            given = len(request.tokens if self._requests else self._before)
            ended.append((Text(list(row.tokens), given), row.labels()))
            if time.monotonic() > deadline:
                return
            request = self._engine.requests.after(request, answer.result.answer)

    def _own_prompt(self, row: _Row, rng: np.random.Generator) -> _Reading[Request]:
        """Continues the first words of a user's turn. They spread the prompts over many kinds of task."""
        opening = self._engine.tokenizer.continuation(str(rng.choice(self._openings)), False)
        yield from row.begin([*self._before, *opening[: self._longest // 2]])
        while len(row.tokens) < len(self._before) + self._longest:
            if (token := row.sample(1, rng)) in self._like.terms.end_tokens:
                break
            yield from row.read([token])
        tokens = np.array([*row.tokens, *self._after], np.int32)
        return self._like._replace(tokens=tokens, max_tokens=self._options.length)


def _unconstrained(request: Request) -> Request:
    """Nothing that a record asks of its answer's form, or of its scores, applies to a text to train on."""
    options = request.terms.options.model_copy(update={"top_logprobs": 0})
    return request._replace(terms=request.terms._replace(options=options), grammar=None)
