"""Rewrites the channels of gpt-oss with the tags of other families, so that one reader serves them all."""

import json
import re

import tokenizers

from tts_jax.text.call_formats import Hermes
from tts_jax.text.reasoning import CLOSE, OPEN

_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:/-]+)")


class Channels:
    """An answer is a run of messages, whose headers name their channels and any tools that they call."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._header: list[int] | None = []
        self._is_thinking = self._has_answered = self._is_hidden = False
        self._closing = ""

    def rewrite(self, token: int) -> str | None:
        """What stands for a token in the text, or None if it stands for itself."""
        piece = self._tokenizer.id_to_token(token)
        if self._header is None:
            if piece in ("<|end|>", "<|call|>", "<|return|>", "<|start|>", "<|channel|>"):
                self._header = []
                return self.close()
            return "" if self._is_hidden else None
        if piece != "<|message|>":
            self._header.append(token)
            return ""
        header, self._header = self._tokenizer.decode(self._header, skip_special_tokens=False), None
        return self._open(header)

    def close(self) -> str:
        closing, self._closing = self._closing, ""
        return closing

    def _open(self, header: str) -> str:
        recipient = _RECIPIENT.search(header)
        is_reasoning = "analysis" in header and not recipient
        # Reasoning can only come first, and any that comes later must not pass for the answer.
        self._is_hidden = is_reasoning and self._has_answered
        if self._is_hidden:
            return ""
        was_thinking, self._is_thinking = self._is_thinking, is_reasoning
        if is_reasoning:
            return "\n" if was_thinking else OPEN
        before = CLOSE if was_thinking else "\n" * self._has_answered
        self._has_answered = True
        if not recipient:
            return before
        self._closing = "}" + Hermes.closing
        return f'{before}{Hermes.opening}{{"name": {json.dumps(recipient[1])}, "arguments": '
