"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import llguidance

from tts_jax.text.reasoning import CLOSE, OPEN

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
        anything = "/(?s:.*)/"
        without = f"({anything} & ~({anything} {self.text(tag)} {anything}))"
        if self._special(tag) is None:
            # The lexer is greedy, so text in a terminal of its own would swallow the start of the tag.
            return self._rule("TEXT", f"{without} {self.text(before + tag)}")
        return (
            f"{self._rule('TEXT', f'{without} {self.text(before)}' if before else without)} {self.tag(tag)}"
        )

    def reasoning(self, is_open: bool) -> str:
        """If the prompt has not opened it, the model may leave it out."""
        rest = f"{self.until(CLOSE)} /\\n\\n?/?"
        return rest if is_open else f"({self.tag(OPEN)} {rest})?"

    def _rule(self, kind: str, body: str) -> str:
        self._rules.append(f"{(name := f'{kind}_{len(self._rules)}')}: {body}")
        return name
