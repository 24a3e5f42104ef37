"""What a drafter is trained on: given texts, or prompts for the target to answer."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from tts_jax.api import Engine
from tts_jax.errors import InputError, TooLongError, naming
from tts_jax.jobs.prompts import Record
from tts_jax.options import DistillOptions, GenerationOptions
from tts_jax.serving.request import Request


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
    """Leaves out each prompt that leaves no room for an answer."""
    sampling, requests = GenerationOptions(temperature=options.temperature, seed=options.seed), []
    for place, record in enumerate(records):
        with contextlib.suppress(TooLongError):
            requests.append(within(engine.requests.make(record, place, sampling), options.length))
    if not any(requests):
        raise InputError(f"every prompt in {options.prompts} fills --length {options.length}; raise it")
    return [request for request in requests if request]


def within(request: Request, length: int) -> Request | None:
    """A turn whose text ends by `length`, if that leaves it any answer."""
    room = min(request.max_tokens, length - len(request.tokens))
    return request._replace(max_tokens=room) if room > 0 else None
