"""The channels of gpt-oss become reasoning, an answer and calls."""

import json

import jsonschema
import pytest

from tests.support import tiny
from tests.support.tools import PLACE, REST, TOOLS, VISIT, random_answer
from tts_jax.options import GenerationOptions
from tts_jax.text.call_formats import Call
from tts_jax.text.calls import Toolbox
from tts_jax.text.stream import TextStream

PROMPT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm, é.{PROMPT}"
CALLS = [Call("rest", {"a": 1})]


@pytest.fixture(scope="module")
def words():
    words = tiny.tokenizer()
    names = ("start", "end", "channel", "message", "constrain", "call", "return")
    words.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    return words.backend_tokenizer


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Yes.", ("Hm, é.", "Yes.", [])),
        (f"{THOUGHT}{THOUGHT}<|channel|>fin", ("Hm, é.\nHm, é.", "", [])),
        ("<|channel|>final<|message|>analysis to=rest", (None, "analysis to=rest", [])),
        (
            f'{THOUGHT}<|channel|>commentary to=functions.rest <|constrain|>json<|message|>{{"a": 1}}',
            ("Hm, é.", "", CALLS),
        ),
        (
            f"<|channel|>commentary<|message|>Wait.{PROMPT}{THOUGHT}"
            ' to=functions.rest<|channel|>commentary json<|message|>{"a": 1}<|call|>',
            (None, "Wait.", CALLS),
        ),
    ],
)
def test_channels_come_apart_whole_and_as_they_stream(words, text, parts):
    stream, pieces = TextStream(words, (), PROMPT, Toolbox.of(GenerationOptions(tools=[REST]), THOUGHT)), []
    for token in words.encode(text).ids:
        stream.push(token)
        pieces.append(stream.take())
    stream.flush()
    _, reasoning, answer, calls = zip(*pieces, stream.take(), strict=True)
    assert stream.parts() == parts
    assert ("".join(reasoning) or None, "".join(answer), [*sum(calls, ())]) == parts


def test_a_grammar_keeps_to_the_channels(words):
    options, kinds = GenerationOptions(tools=TOOLS, json_schema=PLACE), set()
    for seed in range(16):
        reasoning, answer, calls = random_answer(words, options, Toolbox.of(options, THOUGHT), PROMPT, seed)
        if not calls:
            jsonschema.validate(json.loads(answer), PLACE)
        for call in calls:
            jsonschema.validate(
                call.arguments, VISIT["parameters"] if call.name == "visit" else {"const": {}}
            )
        kinds.add((reasoning is None, bool(answer), len(calls)))
    assert kinds == {(silent, *kind) for silent in (False, True) for kind in ((True, 0), (False, 1))}
