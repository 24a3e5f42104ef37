import tomllib
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny
from tts_jax import InputError
from tts_jax.options import GenerationOptions
from tts_jax.text.tokenizer import TokenIds, Tokenizer

TURNS = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "<s>{{ m.role }}:{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"
    "{% for call in m.tool_calls or [] %}{% for key, x in call.function.arguments.items() %}{{ key }}={{ x }}"
    "{% endfor %}{% endfor %}<eot>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def saved(folder, words=None, template=TURNS, **config):
    words = words or tiny.tokenizer()
    words.add_tokens(["<think>", "</think>"])
    words.save_pretrained(folder)
    tiny.edit_json(folder / "tokenizer_config.json", **config)
    return Tokenizer("tiny", folder / "tokenizer.json", template)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("words"))


def encode(tokenizer, prompt, **options):
    return tokenizer.encode(prompt, GenerationOptions(**options), context=2048)


def rendered(tokenizer, *turns, **options):
    messages = [{"role": role, "content": content, **dict(*more)} for role, content, *more in turns]
    return tokenizer.backend.decode(encode(tokenizer, messages, **options), skip_special_tokens=False)


TEXT = st.lists(st.sampled_from(["<s>", "<eot>", "</think>", "<", "eot>", "é", "a\n"]), min_size=1).map(
    "".join
)


@given(system=TEXT, user=TEXT)
def test_content_stays_text_and_raw_text_does_not(system, user, tokenizer):
    turns = [
        [tiny.START, *f"{x}:{y}".encode(), tiny.END_OF_TURN] for x, y in [("system", system), ("user", user)]
    ]
    assert encode(tokenizer, user, system=system) == [*turns[0], *turns[1], tiny.START, *b"assistant:"]
    assert encode(tokenizer, user, raw=True).count(tiny.END_OF_TURN) == user.count("<eot>")


def test_a_last_assistant_message_is_continued(tokenizer):
    assert rendered(tokenizer, ("user", "a"), ("assistant", '{"x": ')) == '<s>user:a<eot><s>assistant:{"x": '


def test_messages_as_openai_spells_them(tokenizer):
    parts = [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]
    calls = {"tool_calls": [{"function": {"name": "f", "arguments": '{"k": 1}'}}]}
    turns = [("developer", "a"), ("user", parts), ("assistant", None, calls), ("tool", "d")]
    assert rendered(tokenizer, *turns) == (
        "<s>system:a<eot><s>user:bc<eot><s>assistant:k=1<eot><s>tool:d<eot><s>assistant:"
    )


def test_earlier_reasoning_is_left_to_the_template(tokenizer):
    turns = [("user", "a"), ("assistant", "<think>\nhm\n</think>\n\nb"), ("user", "c")]
    assert "<s>assistant:b<eot>" in rendered(tokenizer, *turns)


def test_a_switch_for_thinking_that_does_nothing_is_reported_once(tmp_path, caplog):
    encode(saved(tmp_path, template=tiny.TEMPLATE), "a", thinking=False)
    assert caplog.messages == []
    tokenizer = saved(tmp_path)
    assert encode(tokenizer, "a", thinking=False) == encode(tokenizer, "a", thinking=True)
    assert ["no switch for thinking" in each for each in caplog.messages] == [True]


def test_a_message_that_a_template_would_drop_is_refused(tokenizer):
    with pytest.raises(InputError, match="drops the role 'critic'"):
        rendered(tokenizer, ("user", "a"), ("critic", "no"))
    with pytest.raises(InputError, match="role and content"):
        rendered(tokenizer, ("user", "a"), ("assistant", None), ("user", "b"))


def test_the_prompt_does_not_depend_on_the_day(tmp_path):
    template = "{{ date_string if date_string is defined else strftime_now('%d %b %Y') }}"
    assert rendered(saved(tmp_path, template=template), ("user", "a")) == "26 Jul 2024"


def test_the_run_file_for_vicuna_writes_its_turns_out(tmp_path):
    run = tomllib.loads((Path(__file__).parents[2] / "configs/papers/spectr-gbv-vicuna.toml").read_text())
    turns = [("user", "a"), ("assistant", "b"), ("user", "c")]
    text = rendered(saved(tmp_path, template=run["chat-template"]), *turns)
    assert text.startswith("<s>A chat between")
    assert text.endswith("questions. USER: a ASSISTANT: b<end>USER: c ASSISTANT:")


@pytest.mark.parametrize("named_by", ["config", "post-processor", "both"])
def test_a_raw_prompt_has_one_bos(named_by, tmp_path):
    words = tiny.tokenizer()
    if named_by != "config":
        adds = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", tiny.START)])
        words.backend_tokenizer.post_processor = adds
    tokenizer = saved(tmp_path, words, **({} if named_by == "post-processor" else {"add_bos_token": True}))
    assert encode(tokenizer, "a", raw=True) == encode(tokenizer, "<s>a", raw=True) == [tiny.START, *b"a"]
    assert encode(tokenizer, "a")[:2] == [tiny.START, *b"u"]


def test_ids_are_taken_as_they_are(tokenizer):
    assert encode(tokenizer, TokenIds([0, 257, 97])) == [0, 257, 97]
    faults = {(): "is empty", (1, 258): "no token 258; its ids are from 0 to 257", (1,) * 2048: "2048 tokens"}
    for ids, cause in faults.items():
        with pytest.raises(InputError, match=cause):
            encode(tokenizer, TokenIds(ids))
