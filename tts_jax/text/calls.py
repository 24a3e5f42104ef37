"""Tools: what a model is told of them, and which part of its answer is calls."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from tts_jax.errors import InputError
from tts_jax.options import GenerationOptions
from tts_jax.text.call_formats import Call, CallFormat, Function, Hermes, format_of

_INSTRUCTIONS = """You can call these tools, which are described in JSON:
<tools>{tools}</tools>

To call one, write its name and its arguments in JSON between these tags:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
If no tool helps, answer in words."""
_RESULT = "<tool_response>\n{}\n</tool_response>"


def offered(options: GenerationOptions) -> list[dict[str, Any]]:
    """The tools that the model is told of."""
    return [] if options.tool_choice == "none" else options.tools or []


class Toolbox(NamedTuple):
    """The functions that an answer may call, and whether it may make `several` calls."""

    format: CallFormat
    functions: Sequence[Function]
    several: bool

    @classmethod
    def of(cls, options: GenerationOptions, template: str) -> Self | None:
        choice, functions = options.tool_choice, [tool["function"] for tool in offered(options)]
        is_named = options.demands_a_call and choice != "required"
        functions = [each for each in functions if not is_named or each["name"] == choice]
        if options.demands_a_call and not functions:
            raise InputError(f"tool_choice is {choice!r:.200}, but no such tool is given")
        several = options.parallel_tool_calls and not is_named
        return cls(format_of(template), functions, several) if functions else None


class CallSplitter:
    """Splits an answer as it arrives. A call that is not well formed stays text.

    Attributes:
        calls: Those that are complete.
    """

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox, self._held, self._sought = toolbox, "", 0
        self._is_prose = False
        self.calls: list[Call] = []

    def feed(self, text: str, last: bool) -> str:
        """What `text` adds to the words of the answer. White space beside a call is dropped."""
        self._held += text
        words = ""
        while (start := self._start()) is not None:
            kept = len(self._held[:start].rstrip())
            words += self._release(kept)
            if not self._take_calls(start - kept + len(self._toolbox.format.opening), last):
                return words + self._release(len(self._held) if last else 0)
        if last:
            return words + self._release(len(self._held.rstrip() if self.calls else self._held))
        opening = self._toolbox.format.opening
        begun = next(
            (opening[:n] for n in range(len(opening), 0, -1) if self._held.endswith(opening[:n])), ""
        )
        return words + self._release(len(self._held.removesuffix(begun).rstrip()))

    def _start(self) -> int | None:
        if opening := self._toolbox.format.opening:
            return start if (start := self._held.find(opening)) >= 0 else None
        return 0 if not self._is_prose and self._held.lstrip().startswith("{") else None

    def _take_calls(self, start: int, last: bool) -> bool:
        """A closing tag may be part of an argument, so each is tried in turn."""
        (form, functions, several), held = self._toolbox, self._held
        while form.closing and (end := held.find(form.closing, max(start, self._sought))) >= 0:
            self._sought = end + len(form.closing)
            if calls := form.read(held[start:end], functions):
                break
        else:
            if not (last and (calls := form.read(held[start:], functions))):
                return False
            self._sought = len(held)
        self.calls = (self.calls + calls)[: None if several else 1]
        self._held, self._sought = held[self._sought :], 0
        return True

    def _release(self, count: int) -> str:
        words, self._held = self._held[:count], self._held[count:]
        self._is_prose |= bool(words)
        return words


def with_tools_described(
    messages: list[dict[str, Any]], tools: Sequence[Any], has_system: bool
) -> list[dict[str, Any]]:
    """Adds them to the system prompt, or to the first message where the template has none."""
    instructions = _INSTRUCTIONS.format(tools=json.dumps([*tools], ensure_ascii=False))
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
    if has_system:
        return [{"role": "system", "content": instructions}, *messages]
    return [{**first, "content": f"{instructions}\n\n{first['content']}"}, *rest]


def with_results_from_the_user(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template with no place for them. They join the user's turn, since roles may have to alternate."""
    turns = []
    for is_users, run in itertools.groupby(messages, lambda each: each["role"] in ("user", "tool")):
        if is_users:
            texts = (_RESULT.format(x["content"]) if x["role"] == "tool" else x["content"] for x in run)
            turns.append({"role": "user", "content": "\n".join(texts)})
        else:
            turns += run
    return turns


def with_calls_written(message: dict[str, Any]) -> str:
    """Its content, followed by its calls."""
    parts = [message["content"]] if message["content"] else []
    for call in message["tool_calls"]:
        match call:
            case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
                parts.append(Hermes().write(Call(name, function.get("arguments", {}))))
            case _:
                raise InputError("a message has a tool call with no function's name")
    return "\n".join(parts)
