"""The rows of a file of JSON, CSV, TSV, Excel, Parquet or plain text, each with the place where it stands."""

import csv
import functools
import gzip
import io
import itertools
import json
import re
import sys
import zipfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import chardet
from pydantic_core import to_jsonable_python

from tts_jax.errors import InputError, naming, reading
from tts_jax.text import limits

Rows = Iterator[tuple[str, Any]]
_Numbered = Iterator[tuple[int, list[str]]]

JSON, TABLES, NO_DELIMITER = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), "\x1f"
_UNREAD = re.compile(r"\.(ya?ml|toml|xml|html|rtf|pdf|docx?|xls|ods|zip|bz2|xz|zst|pkl|arrow|feather)")
# These would pass for Windows-1252, and a short text does not tell them apart.
_NOT_READ = ("Windows-1251", "GB18030", "CP932", "CP949")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", *_NOT_READ)
STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[{"\[])')
# Two lines with tabs, or bare names between commas and then a line with a comma.
_STARTS_AS_TABLE = re.compile(r"[^\t\n]+\t.+\n.+\t|\w+([,;])\w+(\1\w+)*\n.*\1")
_ONE_ARRAY = re.compile(r"\s*\[(?!.*\][ \t]*\n\s*\[)")  # Not a list on each line.
_SPACE, _PUNCTUATION = re.compile(r"\s*"), re.compile(r"(\A\s*\[\s*\]|\s*[\[,\]]?)\s*")
_QUOTE = "put quotes around a cell that holds a delimiter, a quote or a line break, and double those in it"
as_json = functools.partial(to_jsonable_python, inf_nan_mode="null", bytes_mode="base64", fallback=str)


class Cells(dict[str, Any]):
    """A row of a table, in which a list too is text."""


def name_of(path: Path) -> str:
    return "standard input" if path == Path("-") else str(path)


def folded(column: str) -> str:
    return column.strip().lower()


def read_bytes(path: Path) -> bytes:
    with reading(name_of(path)):
        data = sys.stdin.buffer.read() if path == Path("-") else path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limits.LARGEST_UNPACKED + 1)
            limits.check_unpacked(len(data), name_of(path))
    return data


def decoded(data: bytes, name: str, notes: list[str]) -> str:
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    if found == "Windows-1252" and not data.isascii():
        notes.append(f"read as {found}")
    try:
        text = data.decode("utf-8" if found in _NOT_READ else found)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: not UTF-8 or Windows-1252; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_rows(path: Path, columns: Collection[str], named: bool, notes: list[str]) -> Rows:
    """A header has one of `columns`, which the user may have `named`. `notes` gains what was assumed."""
    data, name = read_bytes(path), name_of(path)
    suffix = Path(re.sub(r"(\.(gz|bak|orig))+$", "", path.name.lower())).suffix
    if _UNREAD.fullmatch(suffix):
        raise InputError(f"{name}: {suffix} files are not read; save it as JSON Lines, CSV, .xlsx or .txt")
    if suffix == ".parquet" or data[:4] == data[-4:] == b"PAR1":
        return _parquet_rows(data, name)
    if suffix == ".xlsx" or data.startswith(b"PK\3\4"):
        return _under_header(_workbook_cells(data, name, notes), f"{name}, first sheet", columns, notes)
    text = decoded(data, name, notes).replace("\n\ufeff", "\n")  # Each joined file may have had a mark.
    if suffix in JSON or (suffix not in TABLES and STARTS_AS_JSON.match(text)):
        return json_rows(text, name)
    is_table = named or suffix in TABLES
    header, delimiter = _find_header(text, name, columns, is_table)
    if header or (is_table and text.strip()) or _STARTS_AS_TABLE.match(text):
        return _under_header(_table_cells(text, name, header, delimiter, notes), name, columns, notes)
    notes.append("each line is a prompt")
    return ((f"{name}, line {n}", x.strip()) for n, x in enumerate(lines(text, name), 1) if x.strip())


def lines(text: str, name: str) -> Iterator[str]:
    for number, line in enumerate(re.finditer(r"[^\n]*\n|[^\n]+", text), start=1):
        if line.end() - line.start() > limits.LONGEST_RECORD:
            raise InputError(f"{name}, line {number}: {limits.too_long()}")
        yield line[0]


def json_rows(text: str, name: str) -> Rows:
    """Parses within a window of the text, so that a huge value is refused before it is built."""
    in_array, decoder, longest = _ONE_ARRAY.match(text), json.JSONDecoder(), limits.LONGEST_RECORD
    window, start, place, end, line = "", 0, 0, 0, 1
    for number in itertools.count(1):
        gap = next((_PUNCTUATION if in_array else _SPACE).finditer(text, end))
        line, place = line + text.count("\n", place, gap.end()), gap.end()
        if place == len(text) and (not in_array or "]" in gap[0]):
            return
        if start + len(window) < min(place + longest + 1, len(text)):
            start, window = place, text[place : place + longest * 9 // 8]
        with naming(origin := f"{name}, line {line}" + (f", record {number}" if in_array else "")):
            try:
                if in_array and gap[0].strip() != ("[" if number == 1 else ","):
                    raise ValueError("Expecting ',' or a final ']'")
                value, reached = decoder.raw_decode(window, place - start)
            except RecursionError:
                raise limits.too_deep() from None
            except ValueError as error:
                reason = getattr(error, "msg", str(error))
                reached = len(window) if reason.startswith("Unterminated") else getattr(error, "pos", 0)
                if start + reached - place <= longest:
                    raise InputError(f"not JSON ({reason}); write one object a line, or one array") from None
            if (end := start + reached) - place > longest:
                raise limits.too_long()
            limits.check_nesting(value)
        yield origin, value


def cells_of(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: 2**16].rstrip("\n")], delimiter=delimiter), [])


def is_header(cells: Iterable[str], columns: Collection[str]) -> bool:
    return any(folded(cell) in columns for cell in cells)


def _find_header(text: str, name: str, columns: Collection[str], is_table: bool) -> tuple[str, str]:
    """The line, or "", and its delimiter. A lone name is a header only on the first line."""
    head = list(itertools.islice(lines(text, name), 20))
    for (above, line), delimiter in itertools.product(enumerate(head), "\t,;|"):
        cells = cells_of(line, delimiter)
        # A sentence may have such a name between commas. Two of these signs show one.
        signs = (f"{delimiter} " in line, above > 0, not is_table and any(" " in x.strip() for x in cells))
        if len(cells) > 1 and is_header(cells, columns) and (delimiter == "\t" or sum(signs) < 2):
            return line, delimiter
    return head[0] if head and is_header(cells_of(head[0], NO_DELIMITER), columns) else "", NO_DELIMITER


def _table_cells(text: str, name: str, header: str, delimiter: str, notes: list[str]) -> _Numbered:
    csv.field_size_limit(max(csv.field_size_limit(), limits.LONGEST_RECORD))
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in header}
    # Where commas need no quotes, a cell may open with a quotation. Then none must span lines.
    has_quotation = delimiter in ("\t", NO_DELIMITER) and re.search(r'(?m)(^|\t)"[^"\t\n]+"[^"\t\n]', text)
    if has_quotation and not any(line.count('"') % 2 for line in lines(text, name)):
        dialect["quoting"] = csv.QUOTE_NONE
        notes.append("quotes are kept as text")
    reader, number = csv.reader(lines(text, name), strict=True, **dialect), 1
    try:
        for cells in reader:
            if reader.line_num > number:
                if _is_several_rows(cells, delimiter):
                    raise csv.Error
                notes.append("some quoted cells span lines")
            yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        raise InputError(f"{name}, line {number}: a stray quote would join rows or cells; {_QUOTE}") from None


def _is_several_rows(cells: list[str], delimiter: str) -> bool:
    """Whether each of its lines would be a whole row, with a column of numbers or with many tabs."""
    rows = [line.split(delimiter) for line in re.sub(r"\d+", "0", delimiter.join(cells)).split("\n") if line]
    if len(cells) == 1 or len(rows) == 1 or any(len(row) != len(cells) for row in rows):
        return False
    numbered = any("0" in column[0] and len(set(column)) == 1 for column in zip(*rows, strict=True))
    return numbered or (delimiter == "\t" and len(rows) > 2 and all(row[0] for row in rows))


def _under_header(numbered: _Numbered, name: str, columns: Collection[str], notes: list[str]) -> Rows:
    rows = ((number, cells) for number, cells in numbered if "".join(cells).strip())
    widths: list[int] = []  # Of the rows above the header.
    while (row := next(rows, None)) and not is_header(row[1], columns) and len(widths) < 20:
        widths += [] if row[1][0].startswith("sep=") else [sum(map(bool, row[1]))]  # Excel's hint.
    if not (row and is_header(row[1], columns)):
        wanted = ", ".join(map(repr, columns))
        raise InputError(
            f"{name}, line 1: found no header with any of {wanted}; add one, or give --prompt-field"
        )
    first, header = row[0], [cell.strip() for cell in row[1]]
    if widths and (max(widths) > 1 or sum(map(bool, header)) == 1):
        raise InputError(f"{name}, line {first} looks like a header below other rows; put the header first")
    if repeated := [cell for cell in header if cell and header.count(cell) > 1]:
        raise InputError(f"{name}, line {first}: two columns are called {repeated[0]!r}")
    notes.append(f"line {first} is the header" + (", and what is above it a title" if widths else ""))
    width = before = len(header)
    for number, cells in rows:
        pairs = list(itertools.zip_longest(header, cells))
        # Two short rows may be one with a line break in it. Below a title, one may be a prompt in a list.
        is_cut = before + len(cells) - 1 == width > before or (widths and len(cells) < width)
        # Only a data frame's index has no name.
        if is_cut or any(cell and not key for key, cell in pairs[1:]):
            cause = f"the cells do not fit line {first}'s header; delete that line if it is a title"
            raise InputError(f"{name}, line {number}: {cause}, or {_QUOTE}")
        if (before := len(cells)) < width:
            notes.append("some rows lack their last cells")
        if cells == row[1]:
            notes.append("repeats of the header are skipped")
        else:
            yield f"{name}, line {number}", Cells({key: cell or None for key, cell in pairs if key or cell})


def _workbook_cells(data: bytes, name: str, notes: list[str]) -> _Numbered:
    import openpyxl

    with reading(f"{name} as an Excel workbook"):
        limits.check_unpacked(sum(x.file_size for x in zipfile.ZipFile(io.BytesIO(data)).infolist()), name)
        sheet, *others = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets
        notes += [f"the sheet {each.title!r} is not read" for each in others]
        sheet.reset_dimensions()  # Some programs state them wrongly.
        width = size = 0
        for number, row in enumerate(sheet.values, start=1):
            cells = ["" if cell is None else str(cell).replace("_x000D_\n", "\n") for cell in row]
            width = max(width, len(cells))
            if row and not any(cells):  # As a formula is, if no spreadsheet has computed it.
                notes.append("rows with no saved value are skipped")
            limits.check_unpacked(size := size + 8 * (1 + width) + sum(map(len, cells)), name)
            yield number, cells + [""] * (width - len(cells))


def _parquet_rows(data: bytes, name: str) -> Rows:
    import pyarrow.parquet

    with reading(f"{name} as Parquet"):
        file, numbers, size = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)), itertools.count(1), 0
        groups = [file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)]
        limits.check_answers(file.metadata.num_rows, name)
        limits.check_unpacked(sum(groups), name)
        # A value is stored once for a group, so each row may be as large as its whole group.
        for batch in file.iter_batches(1 + 2**26 // max([*groups, 2**16]), use_threads=False):
            limits.check_unpacked(size := size + batch.nbytes, name)
            # Python's times have no nanoseconds.
            columns = [x.cast("string") if getattr(x.type, "unit", "") == "ns" else x for x in batch.columns]
            for row in pyarrow.record_batch(columns, batch.schema.names).to_pylist():
                yield f"{name}, row {next(numbers)}", as_json(row)
