"""What a drafter is trained on: given texts, or the target's own answers."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tts_jax.api import Engine
from tts_jax.errors import InputError, naming
from tts_jax.jobs.prompts import Record
from tts_jax.options import DistillOptions, GenerationOptions
from tts_jax.serving.answer import Answer
from tts_jax.serving.request import Request

_LONGEST_OWN_PROMPT = 64
_BATCHES_IN_A_GROUP = 8
_FEWEST_ROUNDS = 8


class Text(NamedTuple):
    """The drafter learns to guess the tokens after the first `prompt_tokens`."""

    tokens: list[int]
    prompt_tokens: int


def from_records(engine: Engine, records: Sequence[Record], length: int) -> list[Text]:
    """Each text is cut into pieces of `length` tokens."""
    texts = []
    for record in records:
        with naming(record.origin):
            if not isinstance(record.prompt, str):
                raise InputError("its text is not a string")
            tokens = engine.tokenizer.encode(
                record.prompt, GenerationOptions(raw=True), 2**31, record.version
            )
        texts += [Text(tokens[start : start + length], 1) for start in range(0, len(tokens) - 1, length)]
    return texts


def requests_for(engine: Engine, records: Sequence[Record], options: DistillOptions) -> list[Request]:
    requests = engine.prepare(records, GenerationOptions(temperature=options.temperature, seed=options.seed))
    for request in requests:
        if len(request.tokens) >= options.length:
            with naming(request.record.origin):
                raise InputError(f"the prompt has {len(request.tokens)} tokens; raise --length above that")
    return [_asking(each, each.tokens, min(each.reach, options.length)) for each in requests]


def answers(
    engine: Engine, requests: Sequence[Request] | None, options: DistillOptions, first: int, deadline: float
) -> Iterator[list[Text]]:
    """Yields groups of answers, from number `first` until the deadline.

    It goes round the prompts with new samples. With no prompts, the target writes them too.
    """
    size, limit = _BATCHES_IN_A_GROUP * engine.batch_size, options.answers or sys.maxsize
    for start in range(first, limit, size):
        numbers = range(start, min(start + size, limit))
        if requests:
            asked = [requests[n % len(requests)]._replace(sample=n // len(requests)) for n in numbers]
        else:
            asked = _own_prompts(engine, numbers, options, deadline)
        # Prompts that the target wrote are as much its own text as their answers are.
        given = None if requests else len(engine.tokenizer.around_a_prompt()[0])
        yield [
            Text([*each.request.tokens.tolist(), *each.token_ids], given or len(each.request.tokens))
            for each in _continue(engine, asked, deadline)
        ]
        if time.monotonic() > deadline:
            return


def _own_prompts(engine: Engine, numbers: range, options: DistillOptions, deadline: float) -> list[Request]:
    """Continues an empty user turn. A model with no chat template continues an empty text."""
    sampling = GenerationOptions(temperature=1, top_k=0, seed=options.seed, max_tokens=1)
    (model,), (opening, closing) = engine.prepare([Record("?")], sampling), engine.tokenizer.around_a_prompt()
    longest = min(_LONGEST_OWN_PROMPT, (options.length - len(opening) - len(closing)) // 2)
    if longest < 1:
        raise InputError(f"the chat template alone fills --length {options.length}; raise it")
    openings = [_asking(model, opening, len(opening) + longest)._replace(place=1, sample=n) for n in numbers]
    (answer,) = requests_for(engine, [Record("?")], options)
    asked = []
    for each in _continue(engine, openings, deadline):
        written = [token for token in each.token_ids if token not in model.terms.end_tokens]
        sample = answer._replace(sample=each.request.sample)
        asked.append(_asking(sample, [*opening, *written, *closing], options.length))
    return asked


def _asking(request: Request, tokens: ArrayLike, length: int) -> Request:
    return request._replace(tokens=np.asarray(tokens, np.int32), max_tokens=length - np.size(tokens))


def _continue(engine: Engine, requests: Sequence[Request], deadline: float) -> list[Answer]:
    """An answer that the deadline cuts short is as good to learn from as a whole one."""
    begun: dict[Answer, int] = {}
    for count, event in enumerate(engine.scheduler.follow(engine.submit(requests))):
        begun[event.answer] = event.index
        if event.result and not event.answer.request.error:
            event.result.or_raise()
        if count >= _FEWEST_ROUNDS * min(len(requests), engine.batch_size) and time.monotonic() > deadline:
            break
    return [answer for answer in sorted(begun, key=begun.__getitem__) if not answer.request.error]
