import pytest

from tests.text.test_stream import TOKENIZERS, with_split_characters
from tts_jax.text.vocabulary import bytes_of


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_bytes_of_tokens_join_to_the_text(kind):
    backend, text = TOKENIZERS[kind], " a b你\ufffd😀\n<eot>"
    assert b"".join(bytes_of(backend, token) for token in backend.encode(text).ids) == text.encode()


def test_a_token_may_end_in_part_of_a_character_or_be_unknown():
    assert [bytes_of(with_split_characters(), token) for token in (256, 5000)] == [b"a\xe4", b""]
