"""Calls to tools in each family's format: as they are read, as they are forced, and as a template is told."""

import itertools
import json

import hypothesis
import jsonschema
import pytest
from hypothesis import strategies as st

from tests.support import tiny
from tests.support.tools import PLACE, REST, TOOLS, VISIT, random_answer
from tts_jax import InputError
from tts_jax.options import GenerationOptions
from tts_jax.text.call_formats import Call, Hermes, Llama, Mistral, MistralArgs, Xml, format_of
from tts_jax.text.calls import CallSplitter, Toolbox
from tts_jax.text.grammar import Grammars
from tts_jax.text.tokenizer import Tokenizer

TAGS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"]
NOTE = Call("visit", {"note": "  a </tool_call>\n b", "days": 3, "alone": True, "way": "7"})
IN_JSON = json.dumps({"name": "visit", "arguments": NOTE.arguments})
BARE = json.dumps(NOTE.arguments)
IN_XML = (
    "<function=visit>\n<parameter=note>\n  a </tool_call>\n b\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n<parameter=alone>\nTrue\n</parameter>\n"
    "<parameter=way>\n7\n</parameter>\n</function>"
)
WRITTEN = [
    (
        Hermes(),
        f"Yes.\n\n<tool_call>\n{IN_JSON}\n</tool_call>\n<tool_call>{IN_JSON}</tool_call>\n",
        "Yes.",
        2,
    ),
    (Hermes(), f"<tool_call>[{IN_JSON}, {IN_JSON}]</tool_call> So", " So", 2),
    (Hermes(), f"<tool_call>{IN_JSON}", "", 1),
    (Xml(), f"Yes.\n<tool_call>\n{IN_XML}\n</tool_call>\n<tool_call>\n{IN_XML}\n</tool_call>", "Yes.", 2),
    (Llama(), "\n" + IN_JSON.replace("arguments", "parameters"), "", 1),
    (Mistral(), f"[TOOL_CALLS] [{IN_JSON}]", "", 1),
    (MistralArgs(), f"Yes.[TOOL_CALLS]visit[ARGS]{BARE}[TOOL_CALLS]visit[CALL_ID]a1[ARGS]{BARE}", "Yes.", 2),
    *(
        (form, text, text, 0)
        for form, text in [
            (Hermes(), "a <tool_call>{broken}</tool_call> b <tool_ "),
            (Hermes(), f"<tool_call>{IN_JSON[:-3]}"),
            (Xml(), f"<tool_call>{IN_XML[:-3]}"),
            (Llama(), '{"name": "Bob"}'),
            (Llama(), f"Like {IN_JSON}"),
        ]
    ),
]


@pytest.mark.parametrize(("form", "text", "words", "count"), WRITTEN)
@hypothesis.settings(max_examples=15)
@hypothesis.given(cuts=st.lists(st.integers(0, 300), max_size=60))
def test_calls_are_read_however_the_text_is_cut(form, text, words, count, cuts):
    splitter = CallSplitter(Toolbox(form, [VISIT, REST], several=True))
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(text)])]
    said = "".join(splitter.feed(piece, last=False) for piece in pieces) + splitter.feed("", last=True)
    assert (said, splitter.calls) == (words, [NOTE] * count)


def test_a_call_is_given_once_it_is_closed_and_only_one_if_they_are_not_parallel():
    splitter = CallSplitter(Toolbox(Hermes(), [VISIT], several=False))
    for _ in range(2):
        assert splitter.feed(f"<tool_call>{IN_JSON}</tool_call>", last=False) == ""
        assert splitter.calls == [NOTE]


def words_with(tags):
    words = tiny.tokenizer()
    if tags != "spelled":
        words.add_tokens(TAGS, special_tokens=tags == "special")
    return words.backend_tokenizer


@pytest.mark.parametrize(
    "form", [Hermes(), Xml(), Llama(), Mistral(), MistralArgs()], ids=lambda form: type(form).__name__
)
@pytest.mark.parametrize("tags", ["spelled", "added", "special"])
def test_a_required_call_is_read_back_and_obeys_its_schema(form, tags):
    words, options, names = words_with(tags), GenerationOptions(tools=TOOLS, tool_choice="required"), set()
    for seed, prompt in enumerate(["</think>", "<think>", ""] * 4):
        toolbox = Toolbox(form, [VISIT, REST], several=bool(seed % 2))
        reasoning, answer, calls = random_answer(words, options, toolbox, prompt, seed)
        assert (answer, bool(calls)) == ("", True)
        assert not prompt or (reasoning is None) == (prompt == "</think>")
        for call in calls:
            jsonschema.validate(
                call.arguments, VISIT["parameters"] if call.name == "visit" else {"const": {}}
            )
        names |= {call.name for call in calls}
    assert names == {"visit", "rest"}


def test_with_a_schema_and_tools_an_answer_is_one_or_the_other():
    options, kinds = GenerationOptions(tools=[REST], json_schema=PLACE), set()
    for seed in range(12):
        _, answer, calls = random_answer(
            words_with("added"), options, Toolbox.of(options, ""), "<think>", seed
        )
        if not calls:
            jsonschema.validate(json.loads(answer), PLACE)
        kinds.add((bool(answer), bool(calls)))
    assert kinds == {(True, False), (False, True)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "a(b"}, "cannot compile the regex: .*unclosed group"),
        ({"regex": "(?<=a)b"}, "look-around"),
        ({"json_schema": {"const": "\ud800"}}, "cannot compile the JSON schema"),
        ({"json_schema": {"type": "thing"}}, "cannot compile the JSON schema: .*thing"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"const": "x" * 2**20}}, "over the limit of 1,048,576"),
        ({"tools": [{"name": "f", "parameters": {"type": "thing"}}], "tool_choice": "f"}, "tools' schemas"),
        ({"tools": TOOLS, "tool_choice": "absent"}, "no such tool"),
        ({"tool_choice": "required"}, "no such tool"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_its_cause(options, message):
    options, grammars = GenerationOptions(**options), Grammars(words_with("added"), 262, [tiny.END], [])
    with pytest.raises(InputError, match=message) as refusal:
        grammars.write(options, Toolbox.of(options, ""), "no")
    assert "start:" not in str(refusal.value)


@pytest.mark.parametrize(
    ("template", "form"),
    [
        ("<tool_call><function=f><parameter=p>", Xml),
        ('<tool_call>{"name": "f", "parameters": {}}', Hermes),
        ('{"name": function name, "parameters": a dictionary}', Llama),
        ("[TOOL_CALLS]", Mistral),
        ("[TOOL_CALLS] [ARGS]", MistralArgs),
        ("", Hermes),
    ],
)
def test_a_template_shows_its_format(template, form):
    assert type(format_of(template)) is form


HISTORY = [
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "rest", "arguments": "{}"}}]},
    {"role": "tool", "content": "Done", "tool_call_id": "1"},
]


@pytest.fixture
def rendered(tmp_path):
    def render(template, **options):
        tiny.tokenizer().save_pretrained(tmp_path)
        tokenizer = Tokenizer("tiny", tmp_path / "tokenizer.json", template)
        return tokenizer.detokenize(tokenizer.encode(HISTORY, GenerationOptions(**options), 4096))

    return render


def test_tools_their_messages_and_other_arguments_reach_the_template(rendered):
    template = (
        "{{ tools | tojson }} {{ messages[1].tool_calls[0].function.arguments | length }} "
        "{{ messages[2].role }}:{{ messages[2].content }} {{ effort }}"
    )
    text = rendered(template, tools=[REST], chat_template_kwargs={"effort": "low"})
    assert text == '[{"type": "function", "function": {"name": "rest"}}] 0 tool:Done low'
    assert rendered(template, tools=[REST], tool_choice="none").startswith("null")
    with pytest.raises(InputError, match="cannot set 'chat_template'"):
        rendered(template, chat_template_kwargs={"chat_template": "mine"})


def test_a_template_with_no_place_for_tools_has_them_in_its_system_prompt(rendered):
    text = rendered(tiny.TEMPLATE, tools=TOOLS, system="Be brief.")
    assert text.startswith("<s>system:Be brief.\n\n")
    assert json.dumps(TOOLS) in text
    assert 'assistant:<tool_call>\n{"name": "rest", "arguments": {}}\n</tool_call>\ntool:Done' in text


ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != loop.index0 is even %}{{ raise_exception('no') }}"
    "{% endif %}{{ m.role }}:{{ m.content }};{% endfor %}"
)
THREE_ROLES = "{% for m in messages if m.role != 'tool' %}{{ m.role }}:{{ m.content }};{% endfor %}"
OWN_CALLS = "{% for m in messages %}{{ m.role }}:{{ m.tool_calls or m.content }};{% endfor %}"


@pytest.mark.parametrize(
    ("template", "first"),
    [
        (ALTERNATING, "user"),
        (THREE_ROLES, "system"),
        (OWN_CALLS, "system"),
        (THREE_ROLES + "{{ messages[0]['tools'] }}", "system"),
    ],
)
def test_a_template_with_no_place_for_tools_gets_their_results_from_the_user(template, first, rendered):
    text = rendered(template, tools=TOOLS)
    assert text.startswith(f"{first}:You can call these tools")
    call, result = '{"name": "rest", "arguments": {}}', "<tool_response>\nDone\n</tool_response>"
    assert text.endswith(f"Go;assistant:<tool_call>\n{call}\n</tool_call>;user:{result};")
