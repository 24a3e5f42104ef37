"""Tells a thinking model's reasoning from its answer."""

from typing import Literal

OPEN, CLOSE = "<think>", "</think>"

Thinking = Literal["open", "possible", "no", "channels"]
"""Whether the prompt has begun the reasoning, the model may begin it, there will be none, or the answer comes
in the channels of gpt-oss."""


def has_channels(end_of_prompt: str) -> bool:
    return end_of_prompt.endswith("<|start|>assistant")


def thinking_after(end_of_prompt: str, template: str) -> Thinking:
    if has_channels(end_of_prompt):
        return "channels"
    if end_of_prompt.rstrip().endswith(OPEN):
        return "open"
    return "possible" if CLOSE in template and not end_of_prompt.rstrip().endswith(CLOSE) else "no"


class Splitter:
    """Splits a text as it arrives, without the tags or the white space next to them.

    Some templates open the reasoning in the prompt.

    Attributes:
        thinks: Whether the text begins with reasoning. It is None until enough has come to tell.
    """

    def __init__(self, end_of_prompt: str) -> None:
        self.thinks: bool | None = None
        self._opened = end_of_prompt.rstrip().endswith(OPEN)
        self._part: Literal["reasoning", "answer"] = "reasoning"
        self._part_begun = False
        self._possible_tag = ""
        self._spaces: list[str] = []

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """What `text` adds to the reasoning and to the answer. Both are empty unless the model `thinks`."""
        text, self._possible_tag = self._possible_tag + text, ""
        if self.thinks is None:
            text = text.lstrip()
            if OPEN[:-1].startswith(text) and not last:
                self._possible_tag = text
                return "", ""
            self.thinks, text = self._opened or text.startswith(OPEN), text.removeprefix(OPEN)
        if not self.thinks:
            return "", ""
        if self._part == "answer":
            return "", self._past_first_spaces(text)
        text, closed, rest = text.partition(CLOSE)
        if not (closed or last) and (start := text.rfind(CLOSE[0])) >= 0 and CLOSE.startswith(text[start:]):
            text, self._possible_tag = text[:start], text[start:]
        reasoning = self._before_last_spaces(self._past_first_spaces(text))
        if closed:
            self._part, self._part_begun = "answer", False
        return reasoning, self._past_first_spaces(rest)

    def _past_first_spaces(self, text: str) -> str:
        text = text if self._part_begun else text.lstrip()
        self._part_begun |= bool(text)
        return text

    def _before_last_spaces(self, text: str) -> str:
        """White space waits for a word to follow it."""
        if not (words := text.rstrip()):
            self._spaces.append(text)
            return ""
        spaces, self._spaces = self._spaces, [text[len(words) :]]
        return "".join(spaces) + words


def split_reasoning(end_of_prompt: str, text: str) -> tuple[str | None, str]:
    """The reasoning and the answer of a whole text."""
    splitter = Splitter(end_of_prompt)
    parts = splitter.feed(text, last=True)
    return parts if splitter.thinks else (None, text)
