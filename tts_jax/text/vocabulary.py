"""The bytes behind a token, which the tokenizers library gives only as whole characters."""

import re

import tokenizers

BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
"""How SentencePiece writes a token of one byte."""


def bytes_of(tokenizer: tokenizers.Tokenizer, token: int) -> bytes:
    from transformers.convert_slow_tokenizer import bytes_to_unicode  # Late, as in `Tokenizer`.

    piece = tokenizer.id_to_token(token) or ""
    if found := BYTE.fullmatch(piece):
        return bytes.fromhex(found[1])
    # Some tokenizers drop the space before a first word, so the token is decoded after another.
    anchor = tokenizer.encode("a", add_special_tokens=False).ids
    text = tokenizer.decode([*anchor, token], skip_special_tokens=False)[len(tokenizer.decode(anchor)) :]
    if "\ufffd" not in text or "\ufffd" in piece:
        return text.encode()
    # Only a byte-level vocabulary has other parts of characters, and it has a letter for each byte.
    bytes_by_letter = {letter: byte for byte, letter in bytes_to_unicode().items()}
    return bytes(bytes_by_letter[letter] for letter in piece)
