import random

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support import tiny
from tts_jax.text.stream import TextStream


def sentencepiece_like():
    """Spaces are part of the next word, and unknown characters fall back to bytes, as in CodeLlama."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    model = tokenizers.models.BPE(
        {piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True
    )
    backend, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<s>", "<end>", "<eot>"])
    return backend


def with_split_characters():
    """Tokens that end in part of a character, or begin in one, as Qwen's do."""
    letters = bytes_to_unicode()
    pieces = [bytes([byte]) for byte in range(256)] + [b"a\xe4", b"\xbd\xa0b", b"\xa0\xe4\xbd", b"\xff" * 20]
    vocabulary = {"".join(map(letters.get, piece)): i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<end>", "<eot>", "<think>", "</think>"])
    return backend


TOKENIZERS = {
    "bytes": tiny.tokenizer().backend_tokenizer,
    "sentencepiece": sentencepiece_like(),
    "split": with_split_characters(),
}
TEXT = st.text("ab 你好สวัสดี😀\u200d👩\n", max_size=20)


def streamed(backend, tokens, stops=()):
    stream, pieces = TextStream(backend, stops), []
    for token in tokens:
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    return "".join(pieces) + stream.flush()


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(text=TEXT)
def test_pieces_join_to_the_text(kind, text):
    assert streamed(TOKENIZERS[kind], TOKENIZERS[kind].encode(text).ids) == text


@given(text=st.text("ab你", max_size=12), stops=st.lists(st.text("ab你", min_size=1, max_size=3), max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stops):
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert streamed(TOKENIZERS["bytes"], text.encode(), stops) == (text[: min(found)[1]] if found else text)


RUNS = st.one_of(
    st.sampled_from(["你", "😀", " ", "\n", "\ufffd"]).map(lambda text: [*text.encode()]),
    st.sampled_from([[0xE4], [0xBD], [0xA0], [0x80] * 15, [5000]]),
    st.lists(st.integers(0, 265), max_size=3),
    st.lists(st.integers(253, 265), max_size=3),
)


@pytest.mark.parametrize("kind", TOKENIZERS)
@settings(max_examples=200)
@given(runs=st.lists(RUNS, max_size=8), stops=st.sampled_from([(), ["你<s>never"]]))
def test_any_ids_give_what_the_tokenizer_decodes(kind, runs, stops):
    """They follow a prompt, so a first space stays. An end that is no character is left out."""
    backend, tokens = TOKENIZERS[kind], [token for run in runs for token in run]
    word = backend.encode("a").ids
    assert "a" + streamed(backend, tokens + word, stops) == backend.decode(word + tokens + word)
    cut, whole = "a" + streamed(backend, tokens, stops), backend.decode(word + tokens)
    if kind == "sentencepiece" and whole.endswith("\ufffd"):
        # The tokenizer blots out a last run of bytes for one bad byte, so the text ends before that.
        assert cut in [backend.decode(word + tokens[:end]) for end in range(len(tokens))]
        assert cut.startswith(whole.rstrip("\ufffd"))
    else:
        assert cut == whole.rstrip("\ufffd")


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_character_that_is_cut_short_loses_no_other_text(kind):
    backend = TOKENIZERS[kind]
    assert streamed(backend, [*backend.encode(" ab").ids, 5000, *"你好".encode()[:5]]) == " ab你"


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize(
    ("stop", "text"),
    [("<eot>", "ab\n"), ("\n<eot>b", "ab"), ("<s>", "a"), ("ab", ""), ("eot", "ab\nb"), ("<eot>a", "ab\nb")],
)
def test_a_stop_string_sees_the_special_tokens_that_it_spells_out(kind, stop, text):
    backend = TOKENIZERS[kind]
    assert streamed(backend, backend.encode("a<s>b\n<eot>b").ids, [stop]) == text


def test_reasoning_is_found_between_special_tokens():
    stream = TextStream(backend := TOKENIZERS["split"], ())
    assert "".join(map(stream.push, backend.encode("<think>a<s></think>b").ids)) == "ab"
    assert stream.parts() == ("a", "b", [])


def parts_of_the_whole(end_of_prompt, text, tagged):
    if not (tagged.lstrip().startswith("<think>") or end_of_prompt.rstrip().endswith("<think>")):
        return None, text
    reasoning, _, answer = tagged.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), answer.lstrip()


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_pieces_join_to_the_reasoning_and_the_answer(kind):
    backend, rng = TOKENIZERS[kind], random.Random(0)
    words = ["<think>", "</think>", "</think>", "<", "</th", "ink>", "<thi", " ", "\n\n", "a", "你", "<s>"]
    runs = [*(backend.encode(word).ids for word in words), [0xE4], [0xBD]]
    for _ in range(1500):
        end_of_prompt = rng.choice(["", "", "<think>\n"])
        stops = rng.choice([(), (), ["a "], ["</think>"], ["\n\na", "<s>a"]])
        chosen = [rng.choice(runs[:1] * 8 + runs), *rng.choices(runs, k=rng.randrange(10))]
        stream, pieces, text = TextStream(backend, stops, end_of_prompt), [], ""
        for token in (token for run in chosen for token in run):
            text += "" if stream.stopped else stream.push(token)
            pieces += [stream.take()] if rng.random() < 0.7 else []
        text += stream.flush()
        reasoning, answer = parts_of_the_whole(end_of_prompt, text, stream.with_reasoning_tags())
        *texts, calls = zip(*pieces, stream.take(), strict=True)
        assert ([*map("".join, texts)], any(calls)) == ([text, reasoning or "", answer], False)
        assert stream.parts() == (reasoning, answer, [])
        assert stream.take() == ("", "", "", ())


def test_reasoning_and_answer_are_given_before_the_end():
    stream = TextStream(TOKENIZERS["bytes"], ())
    for text, reasoning, answer in [("<think>\na \n</", "a", ""), ("think>\n\nb ", "", "b ")]:
        for token in text.encode():
            stream.push(token)
        assert stream.take() == (text, reasoning, answer, ())
