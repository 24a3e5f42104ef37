"""Prompt files as 0.1.0 read them, for resuming what it began.

A stored digest shows whether the reading is right, so nothing is checked here.
"""

import csv
import dataclasses
import functools
import io
import itertools
import json
import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from tts_jax.errors import reading
from tts_jax.jobs import formats
from tts_jax.jobs.prompts import Record, prompt_column, read_prompts

_RANKS = (("prompt", "messages"), ("turns", "conversations", "instruction", "question", "problem"), ("text",))
_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")}

_log = logging.getLogger(__name__)


def reader(version: int) -> Callable[[Path, str | None], list[Record]]:
    """The reader of prompt files for a run whose output has this format."""
    return _read_prompts if version == 1 else functools.partial(read_prompts, report=_log.info)


def marked(records: Sequence[Record]) -> list[Record]:
    """The same records, from wherever they came, to be tokenised as 0.1.0 did."""
    return [dataclasses.replace(record, version=1) for record in records]


def _read_prompts(path: Path, field: str | None) -> list[Record]:
    ranks = ((formats.folded(field),),) if field else _RANKS
    rows = _rows(path, [name for rank in ranks for name in rank], named=bool(field))
    with reading(f"{formats.name_of(path)} as 0.1.0 did"):
        return [_record(row, ranks, field, origin) for origin, row in rows]


def _rows(path: Path, columns: Collection[str], named: bool) -> formats.Rows:
    data, name, suffix = formats.read_bytes(path), formats.name_of(path), path.suffix.lower()
    if data[:4] == data[-4:] == b"PAR1":
        import pyarrow.parquet

        rows = map(formats.as_json, pyarrow.parquet.read_table(io.BytesIO(data)).to_pylist())
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, start=1))
        return
    text, is_table = formats.decoded(data, name, []), suffix in formats.TABLES
    if suffix in formats.JSON or (not is_table and formats.STARTS_AS_JSON.match(text)):
        yield from formats.json_rows(text, name)
        return
    lines = list(formats.lines(text, name))
    delimiters = formats.NO_DELIMITER + ("\t" if suffix == ".tsv" else ",;\t")
    for (above, line), delimiter in itertools.product(enumerate(lines[:20]), delimiters):
        cells = formats.cells_of(line, delimiter)
        if formats.is_header(cells, columns):
            titles = all(sum(map(bool, formats.cells_of(each, delimiter))) <= 1 for each in lines[:above])
            prose = len(cells) == 1 or (delimiter != "\t" and any(len(cell.split()) > 1 for cell in cells))
            if not titles or (prose and not is_table and not named):
                break
            csv.field_size_limit(max(csv.field_size_limit(), len(text)))
            table = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=f"{delimiter} " in line)
            header = next(table)
            for cells in table:
                if any(cell.strip() for cell in cells):
                    pairs = itertools.zip_longest(map(str.strip, header), cells)
                    row = {column: cell or None for column, cell in pairs if column or cell}
                    yield f"{name}, line {above + table.line_num}", row
            return
    yield from ((f"{name}, line {n}", line.strip()) for n, line in enumerate(lines, 1) if line.strip())


def _record(row: Any, ranks: Sequence[Sequence[str]], field: str | None, origin: str) -> Record:
    if isinstance(row, str):
        return Record(row, origin=origin, version=1)

    def take(name: str) -> Any:
        return row.pop(
            name if name in row else next((x for x in row if formats.folded(x) == name), name), None
        )

    column = field if field and field in row else prompt_column(row, ranks)
    kind, prompt, later_turns = formats.folded(column), row.pop(column), []
    if kind in ("messages", "turns", "conversations") and str(prompt).lstrip().startswith("["):
        prompt = json.loads(prompt) if isinstance(prompt, str) else prompt
    if isinstance(prompt, list) and prompt and all(isinstance(turn, str) for turn in prompt):
        prompt, *later_turns = prompt
    elif isinstance(prompt, list) and prompt and all(isinstance(x, dict) and "from" in x for x in prompt):
        prompt = [{"role": _ROLES.get(str(x["from"]), x["from"]), "content": x.get("value")} for x in prompt]
        if len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            row.setdefault("reference", prompt.pop()["content"])
    elif kind == "instruction" and (given := take("input")) not in (None, ""):
        prompt = f"{prompt}\n\n{given}"
    own_id = take("id")
    options = {name: x for name in ("max_tokens", "temperature", "seed") if (x := take(name)) is not None}
    if isinstance(temperature := options.get("temperature"), str):
        options["temperature"] = temperature.replace(",", ".")
    return Record(prompt, own_id, options, row, origin, tuple(later_turns), version=1)
