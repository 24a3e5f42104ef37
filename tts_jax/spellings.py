"""The ways in which OpenAI, vLLM, transformers and a table's cells write an option, brought to one."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

import pydantic

# A name goes into a grammar and into a template's markup, so it has nothing that either would read.
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")


def top_k(given: Any) -> Any:
    return 0 if given == -1 else given


def from_json(given: Any) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{reprlib.repr(given)} is not JSON: {error}") from None


def schema(given: Any) -> Any:
    """A JSON schema, its text, or a pydantic model."""
    is_model = isinstance(given, type) and issubclass(given, pydantic.BaseModel)
    return given.model_json_schema() if is_model else from_json(given)


def without_response_format(options: Mapping[str, Any]) -> dict[str, Any]:
    """The same options, with OpenAI's `response_format` as a `json_schema`."""
    others = {name: value for name, value in options.items() if name != "response_format"}
    match from_json(options.get("response_format")):
        case None | {"type": "text"}:
            return others
        case {"type": "json_object"}:
            return others | {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": wanted}} if wanted is not None:
            return others | {"json_schema": wanted}
    raise ValueError("response_format must be of type text, json_object, or json_schema with a schema")


def tools(given: Any) -> list[dict[str, Any]]:
    """In OpenAI's form, which templates read. A tool may be given bare, or as a documented function."""
    if isinstance(given := from_json(given), Mapping):
        given = given.get("tools", [given])
    if not isinstance(given, list | tuple):
        raise ValueError("tools must be a list of functions")
    functions = [*map(_function, given)]
    if len({each["name"] for each in functions}) < len(functions):
        raise ValueError("two tools have the same name")
    return [{"type": "function", "function": each} for each in functions]


def tool_choice(given: Any) -> Any:
    match from_json(given) if isinstance(given, str) and given.startswith("{") else given:
        case {"function": {"name": name}} | {"type": "function", "name": name}:
            return name
    return given


def _function(tool: Any) -> dict[str, Any]:
    if callable(tool):
        from transformers.utils import get_json_schema  # Late, since it takes a second to import.

        try:
            tool = get_json_schema(tool)
        except Exception as error:  # Its errors have no common type.
            raise ValueError(str(error)) from None
    match tool:
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            own = {key: value for key, value in function.items() if key != "type" and value is not None}
            if "input_schema" in own:
                own["parameters"] = own.pop("input_schema")
            if not _TOOL_NAME.fullmatch(name):
                raise ValueError(f"the tool {name!r:.200} needs a name of up to 128 letters, digits or _.:/-")
            if not isinstance(own.get("parameters", {}), Mapping):
                raise ValueError(f"the parameters of the tool {name} are not a JSON schema")
            return own
    raise ValueError(f"the tool {reprlib.repr(tool)} is not a function with a name")
