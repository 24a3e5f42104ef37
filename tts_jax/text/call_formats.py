"""How each family writes a call to a tool: to read one, and to force one."""

import abc
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tts_jax.errors import InputError

if TYPE_CHECKING:
    from tts_jax.text.lark import Lark

Function = Mapping[str, Any]
"""A tool's `name`, and the JSON schema of its `parameters`."""

_NOTES = {"title", "description", "default", "examples"}
_DEFINITIONS = {"$defs", "definitions"}


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


class CallFormat(abc.ABC):
    """Calls stand between two tags.

    Attributes:
        opening: If it is empty, calls are the whole answer.
        closing: If it is empty, they run to the end.
        inner_tags: Any others, which must stay in the text even if they are special tokens.
    """

    opening: ClassVar[str] = "<tool_call>"
    closing: ClassVar[str] = "</tool_call>"
    inner_tags: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def read(self, body: str, functions: Sequence[Function]) -> list[Call]:
        """The calls between the tags, or none if the text is not well formed."""

    @abc.abstractmethod
    def _body(self, lark: "Lark", function: Function) -> str: ...

    def grammar(self, lark: "Lark", functions: Sequence[Function], several: bool) -> str:
        call = (
            f'{lark.tag(self.opening)} "\\n" {self._any_of(lark, functions)} "\\n" {lark.tag(self.closing)}'
        )
        return f'{call} ("\\n" {call})*' if several else call

    def _any_of(self, lark: "Lark", functions: Sequence[Function]) -> str:
        return f"({' | '.join(self._body(lark, each) for each in functions)})"


class Hermes(CallFormat):
    """Qwen2.5, Qwen3 and SmolLM3 write an object. SmolLM2 writes a list of them."""

    key: ClassVar[str] = "arguments"

    def read(self, body: str, functions: Sequence[Function]) -> list[Call]:
        given, calls = _decoded(body), []
        for each in given if isinstance(given, list) else [given]:
            if not (isinstance(each, dict) and isinstance(each.get("name"), str)):
                return []
            arguments = each.get("arguments", each.get("parameters", {}))
            if not isinstance(
                arguments := _decoded(arguments) if isinstance(arguments, str) else arguments, dict
            ):
                return []
            calls.append(Call(each["name"], arguments))
        return calls

    def write(self, call: Call) -> str:
        body = json.dumps({"name": call.name, self.key: call.arguments}, ensure_ascii=False)
        return f"{self.opening}\n{body}\n{self.closing}"

    def _body(self, lark: "Lark", function: Function) -> str:
        start = f'{{"name": "{function["name"]}", "{self.key}": '
        return f'{lark.text(start)} {lark.json(_parameters(function))} "}}"'


class Llama(Hermes):
    """Llama 3 answers with one bare object. Its template takes no more."""

    opening, closing, key = "", "", "parameters"

    def read(self, body: str, functions: Sequence[Function]) -> list[Call]:
        """With no tags, only a tool's name tells a call from an answer in JSON."""
        calls, names = super().read(body, functions), {each["name"] for each in functions}
        return calls if all(call.name in names for call in calls) else []

    def grammar(self, lark: "Lark", functions: Sequence[Function], several: bool) -> str:
        return self._any_of(lark, functions)


class Mistral(Hermes):
    """A list of objects after one tag."""

    opening, closing = "[TOOL_CALLS]", ""

    def grammar(self, lark: "Lark", functions: Sequence[Function], several: bool) -> str:
        call = self._any_of(lark, functions)
        more = f'(", " {call})*' if several else ""
        return f'{lark.tag(self.opening)} / ?\\[/ {call} {more} "]"'


class MistralArgs(CallFormat):
    """Devstral and Mistral Small 3.2 write a tag, a name, perhaps an id, and the arguments for each call."""

    opening, closing, inner_tags = Mistral.opening, "", ("[CALL_ID]", "[ARGS]")

    _HEADER = re.compile(r"\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")

    def read(self, body: str, functions: Sequence[Function]) -> list[Call]:
        calls = []
        while header := self._HEADER.match(body):
            try:
                arguments, end = json.JSONDecoder().raw_decode(body, header.end())
            except (ValueError, RecursionError):
                break
            if not isinstance(arguments, dict):
                break
            calls.append(Call(header[1], arguments))
            if not (body := body[end:].strip()):
                return calls
            body = body.removeprefix(self.opening)
        return []

    def grammar(self, lark: "Lark", functions: Sequence[Function], several: bool) -> str:
        return f"({lark.tag(self.opening)} {self._any_of(lark, functions)}){'+' if several else ''}"

    def _body(self, lark: "Lark", function: Function) -> str:
        return f"{lark.text(function['name'])} {lark.tag('[ARGS]')} {lark.json(_parameters(function))}"


class Harmony(Hermes):
    """gpt-oss sends one message to the tool. `Channels` rewrites that as Hermes would write it."""

    def grammar(self, lark: "Lark", functions: Sequence[Function], several: bool) -> str:
        return self._any_of(lark, functions)

    def _body(self, lark: "Lark", function: Function) -> str:
        recipient = lark.text(f"commentary to=functions.{function['name']} ")
        header = lark.header(f'{recipient} {lark.tag("<|constrain|>")} "json"')
        return f"{header} {lark.json(_parameters(function))}"


class Xml(CallFormat):
    """Qwen3.5 and Qwen3-Coder write each argument between tags: a string bare, and anything else in JSON."""

    _TEMPLATE: ClassVar[dict[str, Any]] = {
        "start_anchor": "<tool_call>",
        "fields": {
            "tool_calls": {
                "open_pattern": r"<function=(?P<name>[^>\n]+)>",
                "close_pattern": r"</function>\s*\Z",
                "content": "xml-inline",
                "content_args": {
                    "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
                },
                "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
            }
        },
    }

    def read(self, body: str, functions: Sequence[Function]) -> list[Call]:
        from transformers.utils.chat_parsing import parse_response  # Late, as in `Tokenizer`.

        if not (body.lstrip().startswith("<function=") and body.rstrip().endswith("</function>")):
            return []
        tools: list[Any] = [*functions]
        if not (parsed := parse_response(body, self._TEMPLATE, prefix="", tools=tools).get("tool_calls")):
            return []
        name, arguments = parsed["function"]["name"], parsed["function"]["arguments"]
        schemas = next((_properties(each) for each in functions if each["name"] == name), {})
        return [Call(name, {key: _typed(value, schemas.get(key)) for key, value in arguments.items()})]

    def _body(self, lark: "Lark", function: Function) -> str:
        schema, name = _parameters(function), function["name"]
        known = {"type", "properties", "required", "additionalProperties", "$schema", *_NOTES, *_DEFINITIONS}
        properties, required = _properties(function), schema.get("required", [])
        if others := sorted(schema.keys() - known):
            raise InputError(
                f"this model's calls cannot obey {others[0]!r} at the top of the schema of {name}"
            )
        if not (isinstance(required, list) and all(isinstance(x, str) and x in properties for x in required)):
            raise InputError(f"the tool {name} requires a parameter that is not among its properties")
        definitions = {key: schema[key] for key in schema.keys() & _DEFINITIONS}

        def parameter(key: str, own: Any) -> str:
            end = lark.text("\n</parameter>")
            if not _is_bare(own):
                value = f"{lark.json(definitions | (own if isinstance(own, dict) else {}))} {end}"
            elif "enum" in own:
                value = f"({' | '.join(map(lark.text, own['enum']))}) {end}"
            else:
                value = lark.until("</parameter>", before="\n")
            start = lark.text(f"\n<parameter={key}>\n")
            return f"({start} {value}){'' if key in required else '?'}"

        parameters = " ".join(parameter(key, own) for key, own in properties.items() if own is not False)
        return f'{lark.text(f"<function={name}>")} {parameters} "\\n</function>"'


def format_of(template: str) -> CallFormat:
    """By what a chat template writes. Any other model is taken to follow Hermes."""
    if "<function=" in template and "<parameter=" in template:
        return Xml()
    if "<|channel|>" in template:
        return Harmony()
    if Mistral.opening in template:
        return MistralArgs() if "[ARGS]" in template else Mistral()
    return Llama() if '"parameters": ' in template and Hermes.opening not in template else Hermes()


def _parameters(function: Function) -> dict[str, Any]:
    """A forced call makes up no parameter, unless its schema asks for that."""
    schema = {"type": "object", **function.get("parameters", {})}
    is_plain = schema.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"})
    lists_all = "properties" in schema or "parameters" not in function
    return {"additionalProperties": False, **schema} if is_plain and lists_all else schema


def _properties(function: Function) -> dict[str, Any]:
    properties = _parameters(function).get("properties")
    return properties if isinstance(properties, dict) else {}


def _is_bare(schema: Any) -> bool:
    """A string with any further constraint is forced in quotes, where llguidance can check it."""
    if not isinstance(schema, dict) or schema.get("type") != "string":
        return False
    choices = schema.get("enum", [""])
    are_texts = isinstance(choices, list) and bool(choices) and all(isinstance(x, str) for x in choices)
    return are_texts and schema.keys() <= {"type", "enum", *_NOTES}


def _typed(value: Any, schema: Any) -> Any:
    """Decodes what transformers leaves as text: a string in quotes, or a value behind a reference."""
    if not isinstance(value, str) or schema is None or _is_bare(schema):
        return value
    decoded = _decoded(value, otherwise=value)
    kinds = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    may_be_text = any(isinstance(each, dict) and "string" in str(each.get("type")) for each in kinds)
    return value if may_be_text and not isinstance(decoded, str) else decoded


def _decoded(text: str, otherwise: Any = None) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return otherwise
