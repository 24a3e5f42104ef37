"""Prompts with their ids and their own options, from records in any of the usual layouts."""

import ast
import collections
import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tts_jax.errors import InputError, naming, validated
from tts_jax.jobs.formats import Cells, folded, name_of, read_rows
from tts_jax.options import GenerationOptions, Options, SamplingOptions
from tts_jax.text import limits, messages

# A field of a later rank is the prompt only in a record that has none of an earlier one.
_PROMPT_FIELDS = (
    ("prompt", "messages"),
    ("turns", "conversations", "instruction", "question", "problem"),
    ("conversation",),
    ("text",),
    ("prompt_token_ids", "input_ids"),
)
_LISTS = ("messages", "turns", "conversations", "conversation")
_MESSAGES_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*(['"])(role|content|from)\1""")
_OPTIONS = {name: name for name in GenerationOptions.model_fields} | {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "system_prompt": "system",
    "response_format": "json_schema",
}
_HOTTEST = 2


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
        version: 1 if it is resumed from a file of that format, and must be tokenised as it was then.
    """

    prompt: Any
    id: Any = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    origin: str | None = None
    later_turns: tuple[str, ...] = ()
    version: int = 2

    def conversation(self, replies: Sequence[str]) -> Any:
        """The prompt of the turn that follows these answers."""
        if not self.later_turns:
            return self.prompt
        messages = [{"role": "user", "content": self.prompt}]
        for reply, turn in zip(replies, self.later_turns, strict=False):
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": turn}]
        if not (isinstance(last := messages[-1]["content"], str) and last.strip()):
            raise InputError(f"turn {len(replies) + 1} is empty, or is not text")
        return messages


class _Continuation(Options, frozen=True):
    continue_final_message: bool | None


def read_prompts(
    path: Path, field: str | None = None, report: Callable[[str], object] = lambda line: None
) -> list[Record]:
    """Reads and checks a whole file. `field` holds the prompts, and `report` is told how it was read."""
    ranks, name = ((folded(field),),) if field else _PROMPT_FIELDS, name_of(path)
    records: list[Record] = []
    notes: list[str] = []
    uses: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for origin, row in read_rows(path, [each for rank in ranks for each in rank], bool(field), notes):
        is_wrapped = isinstance(row, dict) and [*row] == ["prompts"] and isinstance(row["prompts"], list)
        for number, each in enumerate(row["prompts"] if is_wrapped else [row], start=1):
            with naming(place := f"{origin}, record {number}" if is_wrapped else origin):
                records.append(_record(each, ranks, field, place, uses))
            limits.check_answers(len(records), name)
    if not records:
        raise InputError(f"{name} holds no prompts")
    if len(records) == 1 and records[0].later_turns and not {*map(folded, uses["prompt from"])} & {*_LISTS}:
        raise InputError(
            f"{name}: its one list may be prompts or turns; write a record for each, or call it 'turns'"
        )
    said = [f"{use} {', '.join(map(repr, [*fields][:20]))}" for use, fields in uses.items() if fields]
    report(
        "; ".join([f"{name}: {len(records)} record{'s' * (len(records) > 1)}", *said, *dict.fromkeys(notes)])
    )
    return records


def record_of(fields: dict[str, Any], origin: str | None) -> Record:
    """One that is not from a file."""
    return _record(fields, _PROMPT_FIELDS, None, origin, collections.defaultdict(dict))


def prompt_column(row: Mapping[str, Any], ranks: Sequence[Sequence[str]]) -> str:
    for rank in ranks:
        if present := [column for column in row if folded(column) in rank]:
            first, *others = [column for column in present if row[column] is not None] or present[:1]
            if others:
                raise InputError(f"it has both {first!r} and {others[0]!r}; choose one with --prompt-field")
            return first
    wanted = " or ".join(repr(name) for name in ranks[0])
    raise InputError(f"no {wanted} among its fields {[*row][:20]}; name the prompt's with --prompt-field")


def _record(
    row: Any,
    ranks: Sequence[Sequence[str]],
    field: str | None,
    origin: str | None,
    uses: dict[str, dict[str, None]],
) -> Record:
    """`uses` gains the fields that served each purpose."""
    match row:
        case str():
            return Record(row, origin=origin)
        case [dict(), *_]:
            row = {"messages": row}
        case {"custom_id": own_id, "body": dict(body), **outer} if not body.keys() & outer:
            # OpenAI's Batch API, whose route for completions applies no template.
            raw = {"raw": True} if outer.get("url") == "/v1/completions" else {}
            row = {"id": own_id, "custom_id": own_id, **raw, **outer, **body}
    if not isinstance(row, dict):
        raise InputError('not a JSON object such as {"prompt": "..."}')
    column = field if field and field in row else prompt_column(row, ranks)
    kind, prompt, later_turns, replies = folded(column), row.pop(column), [], []
    uses["prompt from"][column] = None
    # Of two spellings of one name, the exact one is obeyed and the other is copied.
    spellings = {_as_name(each): each for each in sorted(row, key=lambda each: each == _as_name(each))}

    def take(name: str, use: str = "obeys") -> Any:
        # pandas writes NaN for an empty cell.
        if name not in spellings or (value := row.pop(spellings[name])) in (None, "") or value != value:
            return None
        uses[use][spellings[name]] = None
        return value

    if isinstance(prompt, str) and (
        (kind in _LISTS and prompt.lstrip().startswith("["))
        or (isinstance(row, Cells) and _MESSAGES_IN_A_CELL.match(prompt))
    ):
        prompt = _list_in_a_cell(column, prompt)
    if prompt is None:
        raise InputError(f"its {column!r} is empty")
    if isinstance(prompt, list) and prompt and all(isinstance(turn, str) for turn in prompt):
        prompt, *later_turns = prompt
    if messages.are_ids(prompt):
        prompt = messages.TokenIds(prompt)
    elif not isinstance(prompt, str):
        prompt, given = messages.standard(prompt), {"continue_final_message": take("continue_final_message")}
        if not validated(_Continuation, given).continue_final_message:
            replies = messages.hold_out(prompt)
        elif prompt and prompt[-1]["role"] != "assistant":
            raise InputError("it has continue_final_message, but its last message is not the assistant's")
    elif kind != "text":
        if kind == "instruction" and (extra := take("input", "prompt from")) is not None:
            prompt = f"{prompt}\n\n{extra}"
        context = row.get(spellings.get("context"))
        passages: list[Any] = context if isinstance(context, list) else [context]
        if passages and all(isinstance(each, str) and each.strip() for each in passages):
            uses["prompt from"][spellings["context"]] = None
            prompt = "\n\n".join([*(each for each in passages if each not in prompt), prompt])

    own_id, options = take("id", "id from"), {}
    for name in spellings:
        if (option := _OPTIONS.get(name)) and option not in options and (value := take(name)) is not None:
            options[option] = _option(name if name == "response_format" else option, spellings[name], value)
    uses["only copies"] |= dict.fromkeys(each for each in row if each not in uses["prompt from"])
    if replies:
        key = next(key for n in range(len(row) + 1) if (key := "reference" + "_reply" * n) not in row)
        row[key], uses["holds out the last reply as"][key] = replies if replies[1:] else replies[0], None
    return Record(prompt, own_id, options, row, origin, tuple(later_turns))


def _as_name(column: str) -> str:
    return re.sub("[ -]", "_", folded(column))


def _option(name: str, column: str, value: Any) -> Any:
    try:
        if name == "system":
            value = messages.text_of(value)
        elif name == "stop" and isinstance(value, str) and re.fullmatch(r"""\[(['"]).*\1\]|\[\]""", value):
            value = _list_in_a_cell(column, value)
        elif name in ("max_tokens", "top_k", "seed") and re.fullmatch(r"\d+([.,]\d{3})+", str(value)):
            raise InputError(f"{name} {value} is ambiguous; write it with digits alone")
        elif name in SamplingOptions.model_fields and isinstance(value, str):
            value = value.replace(",", ".")
        # The cap can be 0 under echo, which the whole run may have.
        value = getattr(validated(GenerationOptions, {"echo": True, name: value}), _OPTIONS[name])
        if name == "temperature" and value > _HOTTEST:
            raise InputError(f"temperature cannot be {value:g} in a record, where the limit is {_HOTTEST}")
    except InputError as error:
        raise InputError(f"{error}; if the column {column!r} is data and not an option, rename it") from None
    return value


def _list_in_a_cell(column: str, cell: str) -> Any:
    """In JSON, or as pandas writes it. In NumPy's form, with no commas, Python would join the strings."""
    try:
        return (
            ast.literal_eval(cell)
            if re.match(r"\s*\[(\{'|'(?!.*'\s+'))", cell, re.DOTALL)
            else json.loads(cell)
        )
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(f"its {column!r} is not a list in JSON") from None
