"""Tokens to text as they arrive, up to the first stop string."""

from collections.abc import Sequence

import tokenizers

# A run of this many undecodable bytes is no longer the start of a character.
_LONGEST_FRAGMENT = 16


def split_reasoning(end_of_prompt: str, text: str) -> tuple[str | None, str]:
    """A thinking model's reasoning and its answer. Some templates open the reasoning in the prompt."""
    if not (text.lstrip().startswith("<think>") or end_of_prompt.rstrip().endswith("<think>")):
        return None, text
    reasoning, _, answer = text.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), answer.lstrip()


class TextStream:
    """Releases text once it is whole characters and cannot be the start of a stop string.

    The library's `DecodeStream` would hold back the whole characters of a token that ends in part
    of another, and it raises on a stray byte.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # Some tokenizers drop the space before a first word, so tokens are decoded after another.
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self._unfinished: list[int] = []
        self._released = 0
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
        self._unfinished.append(token)
        text = self._tokenizer.decode(self._anchor + self._unfinished)[self._anchor_length :]
        start, whole = self._released, len(text.rstrip("\ufffd"))
        if 0 < len(text) - whole < _LONGEST_FRAGMENT:
            self._released = max(start, whole)
            return text[start:whole]
        self._unfinished, self._released = [], 0
        return text[start:]
