"""The rows of a file of JSON, CSV, TSV, Parquet or plain text, each with the place where it stands."""

import csv
import functools
import itertools
import json
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pydantic_core

from tts_jax.errors import InputError, naming
from tts_jax.text import limits

Rows = Iterator[tuple[str, Any]]

STANDARD_INPUT = Path("-")

_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[{"\[])')
_SPACE, _LINE = re.compile(r"\s*"), re.compile(r"[^\n]*\n|[^\n]+")
_LINES_ABOVE_A_HEADER = 20
_NO_DELIMITER = "\x1f"

_as_json = functools.partial(
    pydantic_core.to_jsonable_python, inf_nan_mode="null", bytes_mode="base64", fallback=str
)


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_text(path: Path) -> str:
    return _decoded(_read_bytes(path), name_of(path))


def read_rows(path: Path, columns: Collection[str], named: bool) -> Rows:
    """A table's header is the row that has one of `columns`. If the user `named` it, there must be one."""
    data, name, suffix = _read_bytes(path), name_of(path), path.suffix.lower()
    if suffix == ".parquet" or data[:4] == data[-4:] == b"PAR1":
        return _parquet_rows(data, name)
    text = _decoded(data, name)
    is_table = suffix in (".csv", ".tsv")
    if suffix in (".json", ".jsonl", ".ndjson") or (not is_table and _STARTS_AS_JSON.match(text)):
        return _json_rows(text, name)
    header = _find_header(text, name, columns, "\t" if suffix == ".tsv" else ",;\t")
    if header and (is_table or named or not _is_prose(text, name, *header)):
        return _table_rows(text, name, *header)
    if text.strip() and (is_table or named):
        raise InputError(
            f"{name}, line 1: found no header with a column {' or '.join(map(repr, columns))}; "
            "add one, or name the prompt's column with --prompt-field"
        )
    return (
        (f"{name}, line {n}", line.strip()) for n, line in enumerate(_lines(text, name), 1) if line.strip()
    )


def folded(column: str) -> str:
    return column.strip().lower()


def _read_bytes(path: Path) -> bytes:
    try:
        return sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _decoded(data: bytes, name: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: not UTF-8; save it as UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _lines(text: str, name: str) -> Iterator[str]:
    for number, line in enumerate(_LINE.finditer(text), start=1):
        if line.end() - line.start() > limits.LONGEST_RECORD:
            with naming(f"{name}, line {number}"):
                raise limits.too_long()
        yield line[0]


class _JsonReader:
    """Parses within a window of the text, so that a huge value is refused before it is built."""

    def __init__(self, text: str) -> None:
        self._text, self._window, self._start = text, "", 0
        self._place, self.line = 0, 1
        self._move_to(0)

    @property
    def ended(self) -> bool:
        return self._place == len(self._text)

    def skips(self, character: str) -> bool:
        if found := self._text.startswith(character, self._place):
            self._move_to(self._place + 1)
        return found

    def value(self) -> Any:
        if self._start + len(self._window) < min(self._place + limits.LONGEST_RECORD + 1, len(self._text)):
            self._start = self._place
            self._window = self._text[self._start : self._start + limits.LONGEST_RECORD * 9 // 8]
        offset = self._place - self._start
        try:
            value, end = json.JSONDecoder().raw_decode(self._window, offset)
        except RecursionError:
            raise limits.too_deep() from None
        except ValueError as error:
            reason = getattr(error, "msg", str(error))
            reached = len(self._window) if reason.startswith("Unterminated") else getattr(error, "pos", 0)
            raise (
                limits.too_long() if reached - offset > limits.LONGEST_RECORD else _not_json(reason)
            ) from None
        if end - offset > limits.LONGEST_RECORD:
            raise limits.too_long()
        limits.check_nesting(value)
        self._move_to(self._start + end)
        return value

    def _move_to(self, place: int) -> None:
        space = _SPACE.match(self._text, place)
        assert space is not None
        self.line += self._text.count("\n", self._place, space.end())
        self._place = space.end()


def _not_json(reason: str) -> InputError:
    return InputError(f"not JSON ({reason}); the file must hold one object per line, or one array of them")


def _json_rows(text: str, name: str) -> Rows:
    reader = _JsonReader(text)
    if not reader.skips("["):
        while not reader.ended:
            with naming(origin := f"{name}, line {reader.line}"):
                value = reader.value()
            yield origin, value
        return
    for number in itertools.count(1):
        if reader.skips("]"):
            break
        separated = number == 1 or reader.skips(",")
        with naming(origin := f"{name}, line {reader.line}, record {number}"):
            if not separated:
                raise _not_json("Expecting ',' or ']'")
            value = reader.value()
        yield origin, value
    with naming(f"{name}, line {reader.line}"):
        if not reader.ended:
            raise _not_json("more follows the array")


def _find_header(text: str, name: str, columns: Collection[str], delimiters: str) -> tuple[int, str] | None:
    """How many lines precede the header, and its delimiter. Only a title may stand above it."""
    above: list[str] = []
    for line in itertools.islice(_lines(text, name), _LINES_ABOVE_A_HEADER):
        # A lone column comes first, since nothing then says which delimiter its cells were quoted for.
        for delimiter in _NO_DELIMITER + delimiters:
            if any(folded(cell) in columns for cell in _cells(line, delimiter)):
                titles = all(sum(map(bool, _cells(each, delimiter))) <= 1 for each in above)
                return (len(above), delimiter) if titles else None
        above.append(line)
    return None


def _is_prose(text: str, name: str, skipped: int, delimiter: str) -> bool:
    """Whether what looks like a header is only a prompt that has such a word in it."""
    cells = _cells(next(itertools.islice(_lines(text, name), skipped, None)), delimiter)
    return len(cells) == 1 or (delimiter != "\t" and any(len(cell.split()) > 1 for cell in cells))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: 2**16].rstrip("\n")], delimiter=delimiter), [])


def _table_rows(text: str, name: str, skipped: int, delimiter: str) -> Rows:
    lines = itertools.islice(_lines(text, name), skipped, None)
    first = next(lines)
    # Spaces after a delimiter belong to a cell, unless the header has them too.
    spaced = f"{delimiter} " in first
    reader = csv.reader(
        itertools.chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    header, usual_limit = None, csv.field_size_limit(limits.LONGEST_RECORD)
    origin = f"{name}, line {skipped + 1}"
    try:
        for cells in reader:
            if header is None:
                header = [cell.strip() for cell in cells]
                if repeated := [cell for cell in header if cell and header.count(cell) > 1]:
                    raise InputError(f"{origin}: two columns are called {repeated[0]!r}")
            elif any(cell.strip() for cell in cells):
                with naming(origin):
                    row = _under(header, cells, delimiter)
                yield origin, row
            origin = f"{name}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{origin}: {error}; a cell in double quotes must double any inside it") from None
    finally:
        csv.field_size_limit(usual_limit)


def _under(header: list[str], cells: list[str], delimiter: str) -> dict[str, str | None]:
    """Only the first column may be filled without having a name, as a data frame's index is."""
    pairs = list(itertools.zip_longest(header, cells))
    if any(cell is None if column else cell for column, cell in pairs[1:]):
        raise InputError(
            f"its {len(cells)} cells do not match the header's {sum(map(bool, header))} names; put a cell "
            f"that holds {delimiter!r} or a line break in double quotes"
        )
    return {column: cell or None for column, cell in pairs if column or cell}


def _parquet_rows(data: bytes, name: str) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches(batch_size=64)
        rows = (batch.slice(place, 1) for batch in batches for place in range(len(batch)))
        for number, row in enumerate(rows, start=1):
            with naming(origin := f"{name}, row {number}"):
                if row.nbytes > 4 * limits.LONGEST_RECORD:
                    raise limits.too_long()
            (fields,) = row.to_pylist()
            yield origin, _as_json(fields)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is not Parquet, or is damaged: {error}") from None
