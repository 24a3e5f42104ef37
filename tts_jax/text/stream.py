"""Tokens to text as they arrive, up to the first stop string."""

from collections.abc import Sequence

import tokenizers
from tokenizers.decoders import DecodeStream

# Some tokenizers drop the space before a first word, so decoding starts inside the prompt.
_CONTEXT_TOKENS = 8


class TextStream:
    """Releases text once it is whole characters and cannot be the start of a stop string."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._decoder.step(tokenizer, list(prompt[-_CONTEXT_TOKENS:]))
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        text = self._held + self._decode(token)
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        doubtful = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        safe = next(doubtful, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back for a stop string that never came."""
        text, self._held = self._held, ""
        return text

    def _decode(self, token: int) -> str:
        try:
            return self._decoder.step(self._tokenizer, token) or ""
        except Exception:
            # With byte fallback, a stray byte spoils the bytes before it, which are already out.
            self._decoder = DecodeStream(skip_special_tokens=True)
            return "\ufffd" + self._tokenizer.decode([token]).lstrip("\ufffd")
