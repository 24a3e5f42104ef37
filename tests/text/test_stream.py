import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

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
    return backend


TOKENIZERS = {"bytes": tiny.tokenizer().backend_tokenizer, "sentencepiece": sentencepiece_like()}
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


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_broken_bytes_and_unknown_ids_lose_no_other_text(kind):
    backend = TOKENIZERS[kind]
    tokens = [
        *"你".encode(),
        0x80,
        *backend.encode(" ab").ids,
        5000,
        *backend.encode("b").ids,
        *"好".encode()[:2],
    ]
    assert streamed(backend, tokens) == "你\ufffd abb"
