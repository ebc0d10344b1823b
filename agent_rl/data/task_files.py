"""Reads rows from JSON Lines, JSON, Parquet, CSV and TSV files, as people and spreadsheets save them."""

import csv
import io
import itertools
import logging
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from etils import epath

from agent_rl import files
from agent_rl.data import json_stream, odd_rows, parquet
from agent_rl.errors import UsageError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", parquet.SUFFIX)
MAX_BYTES = 1024 * files.MIB
MAX_TASKS = 1_000_000

PlacedRow = tuple[str, Any]
"""Where a row is, for messages, and the row."""

_Line = tuple[int, list[str]]
"""A table's line number and cells."""

_T = TypeVar("_T")

_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 16 * files.MIB
_log = logging.getLogger(__name__)


def check_count(count: int, origin: object) -> None:
    if count > MAX_TASKS:
        raise UsageError(f"{origin} has more than {MAX_TASKS:,} tasks. Use a part of it.")


def _listed(rows: Iterator[_T], path: epath.Path) -> list[_T]:
    """Stops soon after the limit, which leaves room for a title and a header."""
    found = list(itertools.islice(rows, MAX_TASKS + _SAMPLE_LINES + 1))
    check_count(len(found) - _SAMPLE_LINES, path)
    return found


def _text(path: epath.Path) -> str:
    text = files.read_text(path, MAX_BYTES, "Use a part of it.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{path}, line {line}: a NUL byte is not text. Save it as UTF-8 JSON Lines or CSV.")
    return text.removesuffix("\x1a")


def _json_values(text: str, path: epath.Path) -> Iterator[PlacedRow]:
    for line, value in json_stream.values(text, decoder=json_stream.OF_TABLES):
        if isinstance(value, Exception):
            raise UsageError(f"{path}, line {line}: {value}.")
        yield f"{path}, line {line}", value


def _json_rows(text: str, path: epath.Path) -> list[PlacedRow]:
    rows = _listed(_json_values(text, path), path)
    whole = rows[0][1] if len(rows) == 1 else None
    if isinstance(whole, dict) and path.suffix.lower() == ".json":
        lists = [key for key in whole if isinstance(whole[key], list)]
        named = [key for key in lists if key.lower() in ("tasks", "data") or len(whole) == 1]
        if len(named) != 1:
            raise UsageError(f'{path} must hold a list of tasks, or an object with one under "tasks".')
        whole = whole[named[0]]
    if isinstance(whole, list):
        check_count(len(whole), path)
        return [(f"{path}, item {number}", item) for number, item in enumerate(whole, 1)]
    return rows


def _parquet_rows(path: epath.Path) -> Iterator[PlacedRow]:
    files.check_size(path, MAX_BYTES, "Use a part of it.")
    name = str(path)
    try:
        check_count(parquet.count_rows(path), path)
        for number, row in enumerate(parquet.read_rows(path), 1):
            yield f"{name}, row {number}", parquet.as_row(row)
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"{path}: {error}.") from None


def _trim(cell: str) -> str:
    """A cell of several lines, such as code or a board, keeps its indentation."""
    return cell if "\n" in cell.strip() else cell.strip().removeprefix("\ufeff")


def _lines(text: str, delimiter: str, path: epath.Path, quote: str | None = '"') -> Iterator[_Line]:
    """The lines that are not blank, with their cells trimmed."""
    # The strict reader refuses an unclosed quote, but also the harmless space in `"a" , b`.
    reader = csv.reader(
        io.StringIO(f"{text}\n\0"), delimiter=delimiter, quotechar=quote, skipinitialspace=True
    )
    number = 1
    for cells in reader:
        if cells == ["\0"]:
            return
        if cells and cells[-1].endswith("\0"):
            raise UsageError(f"{path}, line {number}: a quotation mark is never closed.")
        if any(cells := list(map(_trim, cells))):
            yield number, cells
        number = reader.line_num + 1


def _stray_quote(text: str, delimiter: str) -> int | None:
    """The first line below any title with a cell that opens a quotation and does not end with it."""
    d = re.escape(delimiter)
    title = rf'(?:[^{d}"\n]*+(?:"[^{d}"\n]*+"[^{d}"\n]*+)*+\n)*+(?=[^\n]*{d})'
    cell = rf'(?: *+"(?:[^"]++|"")*+"[^\S{d}\n]*+|(?! *")[^{d}\n]*+)'
    end = re.match(rf"(?:{title})?+(?:{cell}(?:[{d}\n]|\Z))*+", text).end()  # type: ignore[union-attr]
    return text.count("\n", 0, end) + 1 if end < len(text) else None


def _check_quoted_rows(text: str, lines: list[_Line], path: epath.Path) -> None:
    """In TSV, two quotation marks that are only text can make one cell of several whole rows."""
    written = text.split("\n")
    for number, cells in lines:
        spanned = written[number - 1 : number + sum(cell.count("\n") for cell in cells)]
        is_indented = all(
            line.startswith("\t") for line in spanned[1:]
        )  # As code is. A single line passes too.
        if len(cells) > 1 and not is_indented and all(line.count("\t") == len(cells) - 1 for line in spanned):
            raise UsageError(
                f"{path}, line {number}: a quotation mark opens a cell that takes in the next rows. "
                "Save the tasks as CSV or JSON Lines."
            )


def _fit(text: str, delimiter: str, path: epath.Path, quote: str | None = '"') -> tuple[float, int]:
    """The share of the first lines that `delimiter` cuts into the usual number of cells, and that number."""
    widths = []
    try:
        for _, (_, cells) in zip(range(_SAMPLE_LINES), _lines(text, delimiter, path, quote), strict=False):
            widths.append(len(cells))
    except UsageError:
        pass  # Reported when the file is read, if this is its delimiter.
    split = [width for width in widths if width > 1]
    if 2 * len(split) < len(widths) or len(split) < 2:
        return 0.0, 1
    usual = max(statistics.multimode(split))
    return widths.count(usual) / len(widths), usual


def _extent(cells: list[str]) -> int:
    return max(index for index, cell in enumerate(cells, 1) if cell)


def _header_index(lines: list[_Line], width: int) -> int:
    """Skips a title: lines of one cell, or narrow ones with a blank line between them and the table."""
    if width == 1:
        return int(len(lines) > 2 and lines[1][0] > lines[0][0] + 1 and lines[2][0] == lines[1][0] + 1)
    extents = [_extent(cells) for _, cells in lines[:_SAMPLE_LINES]]
    usual = max(2, *statistics.multimode(extents))
    index = next((index for index, extent in enumerate(extents) if extent >= usual), 0)
    while index and extents[index - 1] > 1 and lines[index - 1][0] + 1 == lines[index][0]:
        index -= 1
    return index


def _names(header: _Line, path: epath.Path) -> list[str]:
    names = [cell.lower() for cell in header[1]]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UsageError(f"{path}, line {header[0]}: the column {name!r} is there twice. Rename one.")
        if re.fullmatch(r"-?[\d.,]+", name):
            raise UsageError(f"{path}, line {header[0]}: {name!r} is no column name. Add a header row.")
    return names


def _table_rows(text: str, path: epath.Path) -> list[PlacedRow]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 2))
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    if hint := re.match(r'"?sep=(.)"?.*', text, re.IGNORECASE):  # Excel's way to name the delimiter.
        delimiters, text = hint[1], text[hint.end() :]
    fits = {delimiter: _fit(text[:_SAMPLE_CHARACTERS], delimiter, path) for delimiter in delimiters}
    delimiter = max(fits, key=fits.__getitem__)
    stray = _stray_quote(text, delimiter)
    quote: str | None = '"'
    if stray and delimiter == "\t":  # Many programs write TSV without any quoting.
        _log.warning(
            "%s, line %d: a cell is not quoted as in CSV, so all quotation marks are text.", path, stray
        )
        stray, quote = None, None
        fits[delimiter] = _fit(text[:_SAMPLE_CHARACTERS], delimiter, path, quote)
    if not (lines := _listed(_lines(text, delimiter, path, quote), path)):
        return []
    if stray:
        raise UsageError(
            f"{path}, line {stray}: text follows the quotation mark that closes a cell. Put the whole cell "
            'in quotation marks, and write each one inside it as "".'
        )
    if delimiter == "\t" and path.suffix.lower() == ".tsv":
        _check_quoted_rows(text, lines, path)
    first = _header_index(lines, fits[delimiter][1])
    if first:
        _log.warning(
            "%s: the header is taken from line %d, and what is above is skipped.", path, lines[first][0]
        )
    names = _names(lines[first], path)
    rows = []
    for number, cells in lines[first + 1 :]:
        place = f"{path}, line {number}"
        if cells == lines[first][1]:  # Files that were joined repeat their header.
            continue
        if _extent(cells) > _extent(names):
            raise UsageError(
                f"{place}: {_extent(cells)} cells, but the header has {_extent(names)}. Name every column, "
                f"and put quotation marks around text that holds {delimiter!r}."
            )
        if len(cells) < _extent(names):
            raise UsageError(
                f"{place}: {len(cells)} of {_extent(names)} cells. Fill the row up, or remove it."
            )
        # A column without a name is the row number that pandas writes.
        rows.append((place, {name: cell for name, cell in zip(names, cells, strict=False) if name}))
    check_count(len(rows), path)
    for index, kind in itertools.islice(odd_rows.find([row for _, row in rows]), _SAMPLE_LINES):
        _log.warning("%s: this task looks like a row of %s. If it is one, remove it.", rows[index][0], kind)
    return rows


def read_rows(path: epath.Path) -> Iterable[PlacedRow]:
    """The rows of a file with one of `SUFFIXES`. A table's cells are text, under lower-case names."""
    if path.suffix.lower() == parquet.SUFFIX:
        return _parquet_rows(path)
    reader = _table_rows if path.suffix.lower() in (".csv", ".tsv") else _json_rows
    return reader(_text(path), path)
