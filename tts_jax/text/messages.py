"""Chat messages, from any of their usual spellings to the one that templates read."""

import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from tts_jax.errors import InputError

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    "system": "system",
}
_CALLS = ("tool_calls", "function_call")


class TokenIds(tuple[int, ...]):
    """A prompt that has been tokenised already, and to which nothing is added."""


def are_ids(given: Any) -> bool:
    if not (isinstance(given, list | tuple) and given):
        return False
    return all(isinstance(each, numbers.Integral) and not isinstance(each, bool) for each in given)


def standard(messages: Any) -> list[dict[str, Any]]:
    """Copies, each with a `role` and with text as its `content`."""
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise _not_messages()
    return [_standard(message) for message in messages]


def text_of(content: Any) -> Any:
    """Joins a list of parts, as OpenAI's and Anthropic's formats have them."""
    if not isinstance(content, list | tuple):
        return content
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in content]
    if others := [part for part, text in zip(content, texts, strict=True) if not isinstance(text, str)]:
        kind = others[0].get("type") if isinstance(others[0], Mapping) else type(others[0]).__name__
        raise InputError(f"a message has a part of type {kind!r}, and only text can be read")
    return "".join(texts)


def hold_out(messages: list[dict[str, Any]]) -> list[Any]:
    """Removes the replies at the end. Each is given as its text, or whole if it holds more than that."""
    replies = []
    while messages and messages[-1]["role"] == "assistant":
        reply = messages.pop()
        replies.append(reply if any(map(reply.get, (*_CALLS, "reasoning_content"))) else reply["content"])
    return replies[::-1]


def with_parsed_arguments(call: Any) -> Any:
    """OpenAI's tool calls hold their arguments as JSON text, and templates expect an object."""
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            try:
                return {**call, "function": {**function, "arguments": json.loads(arguments or "{}")}}
            except (ValueError, RecursionError):
                raise InputError(f"the arguments of a call to {function.get('name')} are not JSON") from None
    return call


def _standard(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise _not_messages()
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role" if "role" in message else "from", None)
    no_text = "" if any(map(message.get, _CALLS)) else None
    content = text_of(message.pop("content" if "content" in message else "value", no_text))
    if not (isinstance(role, str) and isinstance(content, str)):
        raise _not_messages()
    return {"role": _ROLES.get(role.lower(), role), "content": content, **message}


def _not_messages() -> InputError:
    return InputError("a prompt is text, or a list of messages whose role and content are text")
