"""Tools and a schema, which several tests ask for, and answers that obey them."""

import numpy as np
import pytest

from tests.support import tiny
from tts_jax.text.grammar import Grammars
from tts_jax.text.reasoning import thinking_after
from tts_jax.text.stream import TextStream

PLACE = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "size": {"enum": [1, 22, None]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
VISIT = {
    "name": "visit",
    "parameters": {
        "type": "object",
        "properties": {
            "place": {"$ref": "#/$defs/place"},
            "note": {"type": "string", "description": "Free text."},
            "way": {"type": "string", "enum": ["on foot", "7"]},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "days": {"type": "integer", "minimum": 0, "maximum": 99},
            "alone": {"type": "boolean"},
        },
        "required": ["place", "way", "code", "days"],
        "$defs": {"place": PLACE},
    },
}
REST = {"name": "rest"}
TOOLS = [{"type": "function", "function": each} for each in (VISIT, REST)]


def random_answer(words, options, toolbox, prompt, seed):
    """A random walk through the grammar, which prefers whatever may end a part of it."""
    grammars, rng = Grammars(words, words.get_vocab_size(), [tiny.END], []), np.random.default_rng(seed)
    matcher = grammars.start(grammars.write(options, toolbox, thinking_after(prompt, "</think>")))
    stream, plan = TextStream(words, (), prompt, toolbox), []
    endings = [words.encode(each).ids for each in ("\n</parameter>", "</think>", "<think>", "<|end|>", '"')]
    for _ in range(3000):
        allowed = np.flatnonzero(np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little"))
        if not plan or plan[0] not in allowed:
            plan = [*endings[rng.integers(5)]] if rng.random() < 0.5 else []
        token = plan.pop(0) if plan and plan[0] in allowed else int(rng.choice(allowed))
        matcher.advance(token)
        assert matcher.fault is None
        if token == tiny.END:
            stream.flush()
            return stream.parts()
        stream.push(token)
    pytest.fail("the answer did not end")
