"""Prompts with their ids and their own options, and the files that hold them."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tts_jax.errors import InputError, naming

_PROMPT_FIELDS = ("prompt", "messages")
_OPTION_FIELDS = ("max_tokens", "temperature", "seed")


@dataclasses.dataclass(frozen=True)
class Record:
    """One prompt.

    Attributes:
        prompt: Text, or chat messages.
        id: Its own id; without one, its place from 0 is used.
        options: Generation options that hold for this prompt alone.
        fields: Whatever else it carries, such as a gold answer.
        origin: Where it stands, for error messages.
    """

    prompt: Any
    id: Any = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    origin: str | None = None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None


def read_prompts(path: Path, field: str | None = None) -> list[Record]:
    """Reads JSON Lines. A record's prompt is in `field`, or else in "prompt" or "messages"."""
    records = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            with naming(origin := f"{path}, line {number}"):
                records.append(_parse(line, field, origin))
    if not records:
        raise InputError(f"{path} holds no prompts")
    return records


def _parse(line: str, field: str | None, origin: str) -> Record:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise InputError(f"not JSON ({reason}); the file must hold one JSON object per line") from None
    if not isinstance(fields, dict):
        raise InputError('not a JSON object such as {"prompt": "..."}')

    wanted = (field,) if field else _PROMPT_FIELDS
    filled = [name for name, value in fields.items() if value is not None]
    present = [name for name in wanted if name in filled]
    if len(present) != 1:
        fault = (
            f"both {present[0]!r} and {present[1]!r}" if present else "no " + " or ".join(map(repr, wanted))
        )
        raise InputError(f"{fault} among its values {filled}; name the prompt's field with --prompt-field")
    prompt, own_id = fields.pop(present[0]), fields.pop("id", None)
    options = {name: value for name in _OPTION_FIELDS if (value := fields.pop(name, None)) is not None}
    return Record(prompt, own_id, options, fields, origin)
