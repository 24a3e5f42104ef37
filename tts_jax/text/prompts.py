"""Prompts with their ids and their own options, from records in any of the usual layouts."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tts_jax.errors import InputError, naming
from tts_jax.text.formats import folded, name_of, read_rows

# A field of a later rank is the prompt only in a record that has none of an earlier one.
_PROMPT_FIELDS = (
    ("prompt", "messages"),
    ("turns", "conversations", "instruction", "question", "problem"),
    ("text",),
)
_LISTS = ("messages", "turns", "conversations")
_OPTION_FIELDS = ("max_tokens", "temperature", "seed")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
}


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    """One prompt, or one conversation.

    Attributes:
        prompt: Text, or chat messages.
        id: Its own id; without one, its place from 0 is used.
        options: Generation options that hold for this prompt alone.
        fields: Whatever else it carries, such as a gold answer.
        origin: Where it stands, for error messages.
        later_turns: What the user says after each answer.
        goes_on: Whether more turns may be added.
    """

    prompt: Any
    id: Any = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    origin: str | None = None
    later_turns: tuple[str, ...] = ()
    goes_on: bool = False

    def conversation(self, replies: Sequence[str]) -> Any:
        """The prompt of the turn that follows these answers."""
        if not (self.later_turns or self.goes_on):
            return self.prompt
        messages = [{"role": "user", "content": self.prompt}]
        for reply, turn in zip(replies, self.later_turns, strict=False):
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": turn}]
        if not (isinstance(last := messages[-1]["content"], str) and last.strip()):
            raise InputError(f"turn {len(replies) + 1} is empty, or is not text")
        return messages


def read_prompts(path: Path, field: str | None = None) -> list[Record]:
    """Reads and checks a whole file. `field` says which one of a record holds its prompt."""
    ranks = ((folded(field),),) if field else _PROMPT_FIELDS
    records = []
    for origin, row in read_rows(path, [name for rank in ranks for name in rank], named=bool(field)):
        with naming(origin):
            records.append(
                Record(row, origin=origin) if isinstance(row, str) else _record(row, ranks, field, origin)
            )
    if not records:
        raise InputError(f"{name_of(path)} holds no prompts")
    return records


def _record(row: Any, ranks: Sequence[Sequence[str]], field: str | None, origin: str) -> Record:
    if not isinstance(row, dict):
        raise InputError('not a JSON object such as {"prompt": "..."}')
    column = field if field and field in row else _prompt_column(row, ranks)
    kind, prompt, later_turns = folded(column), row.pop(column), []
    if kind in _LISTS and isinstance(prompt, str) and prompt.lstrip().startswith("["):
        prompt = _list_in_a_cell(column, prompt)

    if prompt is None:
        raise InputError(f"its {column!r} is empty")
    if isinstance(prompt, list) and prompt and all(isinstance(turn, str) for turn in prompt):
        prompt, *later_turns = prompt
    elif isinstance(prompt, list) and prompt and all(isinstance(x, dict) and "from" in x for x in prompt):
        prompt = [{"role": _ROLES.get(str(x["from"]), x["from"]), "content": x.get("value")} for x in prompt]
        # The last answer is what the model is asked for.
        if len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            row.setdefault("reference", prompt.pop()["content"])
    elif kind == "instruction" and (given := _take(row, "input")) not in (None, ""):
        prompt = f"{prompt}\n\n{given}"

    own_id = _take(row, "id")
    options = {name: value for name in _OPTION_FIELDS if (value := _take(row, name)) is not None}
    if isinstance(temperature := options.get("temperature"), str):
        options["temperature"] = temperature.replace(",", ".")
    return Record(prompt, own_id, options, row, origin, tuple(later_turns))


def _prompt_column(row: Mapping[str, Any], ranks: Sequence[Sequence[str]]) -> str:
    for rank in ranks:
        if present := [column for column in row if folded(column) in rank]:
            first, *others = [column for column in present if row[column] is not None] or present[:1]
            if others:
                raise InputError(f"it has both {first!r} and {others[0]!r}; choose one with --prompt-field")
            return first
    wanted = " or ".join(repr(name) for name in ranks[0])
    raise InputError(f"no {wanted} among its fields {[*row][:20]}; name the prompt's with --prompt-field")


def _take(row: dict[str, Any], name: str) -> Any:
    column = name if name in row else next((column for column in row if folded(column) == name), name)
    return row.pop(column, None)


def _list_in_a_cell(column: str, cell: str) -> Any:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        raise InputError(f"its {column!r} is not a list in JSON") from None
