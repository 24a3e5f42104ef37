"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import llguidance

from tts_jax.text.reasoning import CLOSE, OPEN, Thinking

# Where any white space is allowed, little is forced, and a small model may write it for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """Each method gives an expression, and keeps the rules that it needs.

    `special` gives the id of a tag that llguidance takes for a special token, which no text can spell.
    """

    def __init__(self, special: Callable[[str], int | None]) -> None:
        self._special = special
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def tag(self, tag: str) -> str:
        return self.text(tag) if (token := self._special(tag)) is None else f"<[{token}]>"

    def json(self, schema: Mapping[str, Any]) -> str:
        own = schema.get("x-guidance", _ONE_LINE)
        return self._rule("json", f"%json {json.dumps({**schema, 'x-guidance': own})}")

    def regex(self, pattern: str) -> str:
        return f"/{llguidance.regex_to_lark(pattern)}/"

    def until(self, tag: str, before: str = "") -> str:
        """Any text without `tag`, then `before` and the tag."""
        if self._special(tag) is None:
            # The lexer is greedy, so text in a terminal of its own would swallow the start of the tag.
            return self._without(tag, then=before + tag)
        return f"{self._without(tag, then=before)} {self.tag(tag)}"

    def reasoning(self, thinking: Thinking) -> str:
        """If the prompt has not opened it, the model may leave it out."""
        if thinking == "no":
            return ""
        if thinking == "channels":
            ending = f'{self.tag("<|end|>")} {self.tag("<|start|>")} "assistant"'
            return f"({self.header(self.text('analysis'))} {self._without(CLOSE)} {ending})?"
        rest = f"{self.until(CLOSE)} /\\n\\n?/?"
        return rest if thinking == "open" else f"({self.tag(OPEN)} {rest})?"

    def header(self, channel: str) -> str:
        """Of a message of gpt-oss."""
        return f"{self.tag('<|channel|>')} {channel} {self.tag('<|message|>')}"

    def _without(self, tag: str, then: str = "") -> str:
        anything = "/(?s:.*)/"
        ending = self.text(then) if then else ""
        return self._rule("TEXT", f"({anything} & ~({anything} {self.text(tag)} {anything})) {ending}")

    def _rule(self, kind: str, body: str) -> str:
        self._rules.append(f"{(name := f'{kind}_{len(self._rules)}')}: {body}")
        return name
