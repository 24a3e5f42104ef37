"""What a drafter is trained on: given texts, or the target's own answers."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tts_jax.api import Engine
from tts_jax.engine.state import Status
from tts_jax.errors import InputError, NumericalError, naming
from tts_jax.options import DistillOptions, GenerationOptions
from tts_jax.planning.planner import Planner
from tts_jax.runtime.batch import Batch
from tts_jax.runtime.cost_table import CostTable
from tts_jax.runtime.request import Request, stack_sampling
from tts_jax.text.prompts import Record

_LONGEST_OWN_PROMPT = 64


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
            tokens = engine.tokenizer.encode(record.prompt, GenerationOptions(raw=True), context=2**31)
        texts += [Text(tokens[start : start + length], 1) for start in range(0, len(tokens) - 1, length)]
    return texts


def requests_for(engine: Engine, records: Sequence[Record], options: DistillOptions) -> list[Request]:
    requests = engine.prepare(records, GenerationOptions(temperature=options.temperature, seed=options.seed))
    for request in requests:
        if len(request.tokens) >= options.length:
            with naming(request.record.origin):
                raise InputError(f"the prompt has {len(request.tokens)} tokens; raise --length above that")
    return [
        each._replace(max_tokens=min(each.max_tokens, options.length - len(each.tokens))) for each in requests
    ]


def answers(
    engine: Engine, requests: Sequence[Request] | None, options: DistillOptions, first: int, deadline: float
) -> Iterator[list[Text]]:
    """Yields batches of answers, from number `first` until the deadline.

    It goes round the prompts with new samples. With no prompts, the target writes them too.
    """
    size = engine.batch_size
    for start in itertools.takewhile(
        lambda n: n < (options.answers or math.inf), itertools.count(first, size)
    ):
        numbers = range(start, start + size)
        if requests:
            asked = [requests[n % len(requests)]._replace(sample=n // len(requests)) for n in numbers]
        else:
            asked = _own_prompts(engine, numbers, options, deadline)
        continued = _continue(engine, asked, deadline)
        # Prompts that the target wrote are as much its own text as their answers are.
        given = None if requests else len(engine.tokenizer.around_a_prompt()[0])
        yield [
            Text([*each.tokens, *new], given or len(each.tokens))
            for each, new in zip(asked, continued, strict=True)
        ]
        if time.monotonic() > deadline:
            return


def _own_prompts(engine: Engine, numbers: range, options: DistillOptions, deadline: float) -> list[Request]:
    """Continues an empty user turn. A model with no chat template continues an empty text."""
    tokenizer = engine.tokenizer
    (model,) = engine.prepare([Record("?")], GenerationOptions(temperature=1, top_k=0, seed=options.seed))
    opening, closing = tokenizer.around_a_prompt()
    longest = min(_LONGEST_OWN_PROMPT, (options.length - len(opening) - len(closing)) // 2)
    if longest < 1:
        raise InputError(f"the chat template alone fills --length {options.length}; raise it")
    openings = [model._replace(tokens=opening, place=1, sample=n, max_tokens=longest) for n in numbers]
    (answer,) = requests_for(engine, [Record("?")], options)
    ends = {*model.end_tokens}
    prompts = [
        [*opening, *(x for x in new if x not in ends), *closing]
        for new in _continue(engine, openings, deadline)
    ]
    return [
        answer._replace(tokens=tokens, sample=n, max_tokens=options.length - len(tokens))
        for n, tokens in zip(numbers, prompts, strict=True)
    ]


def _continue(engine: Engine, requests: Sequence[Request], deadline: float) -> list[list[int]]:
    """An answer that the deadline cuts short is as good to learn from as a whole one."""
    setup = engine.setup
    planner = Planner(setup.menu, CostTable(setup, stack_sampling(requests), capacity=256))
    batch = Batch(setup, planner, requests, len(requests), adapter=None)
    batch.prefill()
    continued: list[list[int]] = [[] for _ in requests]
    for count, (rounds, _) in enumerate(batch.steps()):
        if np.any(rounds.status == Status.FAILED):
            raise NumericalError("the target's logits are not finite; its weights may be damaged")
        for row, tokens in enumerate(continued):
            tokens += rounds.tokens[:, row, 0][rounds.counts[:, row] > 0].tolist()
        if count >= 8 and time.monotonic() > deadline:
            break
    return continued
