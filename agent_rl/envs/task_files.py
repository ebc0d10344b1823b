"""Reads rows from JSON Lines, JSON, CSV and TSV files, as people and spreadsheets save them."""

import codecs
import csv
import io
import json
import re
from typing import Any

from etils import epath

from agent_rl.errors import UsageError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
MAX_BYTES = 1 << 30

Row = tuple[str, Any]
"""Where a row is, for messages, and the row."""

_SPACE = re.compile(r"\s*")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _text(path: epath.Path) -> str:
    try:
        if path.stat().length > MAX_BYTES:
            raise UsageError(f"{path} is larger than 1 GiB. Tasks are held in memory: use a part of it.")
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    try:
        text = raw.decode(next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig"))
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")  # What Excel saves in western locales.
    if "\0" in text:
        raise UsageError(f"{path} is not a text file. Save it as UTF-8 JSON Lines, JSON or CSV.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_rows(text: str, path: epath.Path) -> list[Row]:
    decoder, rows, position, line = json.JSONDecoder(), [], 0, 1
    counted = 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
        rows.append((f"{path}, line {line}", value))
    if len(rows) == 1 and isinstance(rows[0][1], list):
        return [(f"{path}, item {number}", item) for number, item in enumerate(rows[0][1], 1)]
    return rows


def _table_rows(text: str, path: epath.Path) -> list[Row]:
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    return [(str(path), row) for row in csv.DictReader(io.StringIO(text), delimiter=delimiter)]


def read_rows(path: epath.Path) -> list[Row]:
    """The rows of a file with one of `SUFFIXES`."""
    reader = _table_rows if path.suffix.lower() in (".csv", ".tsv") else _json_rows
    return reader(_text(path), path)
