"""Streams the JSON values of a file, however it was saved: as lines or one array, gzipped, in UTF-16."""

import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from etils import epath

from agent_rl import files

MAX_RECORD_CHARACTERS = 64 * 2**20
_CHUNK = 2**20
_SPANS_LINES = re.compile(r"\s*(\[\s*[\[{\]]|\{[ \t]*\n)")
_LINE_OF_MESSAGES = re.compile(r'\s*\[ ?\{ ?"(role|from|content)"[^\n]*\n?\Z')
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)  # Tabs inside strings are harmless.
OF_TABLES = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
"""Reads NaN, as pandas writes it, as a blank."""

OnBadLine = Callable[[str], None]
"""Takes a message such as `logs.jsonl:12: not valid JSON`. It may raise to stop the reading."""


def read_records(path: epath.Path, on_bad_line: OnBadLine) -> Iterator[tuple[int, Any]]:
    """Each line's value, or each item of a file that is one array, with the line on which it starts."""
    line = 0
    try:
        with path.open("rb") as file:
            if not file.seekable():
                raise OSError("it is a pipe; save it as a file first")
            is_packed = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            text = files.stream_text(gzip.GzipFile(fileobj=file) if is_packed else file)
            head = "".join(itertools.islice(filter(str.strip, iter(lambda: text.readline(_CHUNK), "")), 2))
            text.seek(0)
            for line, value in values("", text.read) if _is_document(head) else _lines(text):
                if isinstance(value, Exception):
                    on_bad_line(f"{path}:{line}: {_reason(value)}")
                else:
                    yield line, value
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        on_bad_line(f"{path}:{line + 1}: the file is damaged or cut off, and the rest is skipped ({error})")
    except OSError as error:
        raise files.unreadable(path, error) from error


def _is_document(head: str) -> bool:
    """Whether a file that starts so is one array, or indented objects, rather than a value on each line."""
    if not _SPANS_LINES.match(head) or _LINE_OF_MESSAGES.match(head):
        return False
    first, second, *_ = [*head.lstrip().split("\n", 2), ""]
    only_first_is_damaged = first.strip() != "[" and second.startswith("[") and _is_whole(second)
    return not (_is_whole(first) or only_first_is_damaged)


def _is_whole(line: str) -> bool:
    try:
        _DECODER.decode(line)
    except (ValueError, RecursionError):
        return False
    return True


def _reason(error: Exception, line: str = "") -> str:
    if isinstance(error, UnicodeError):
        return "not UTF-8; save the file in that encoding"
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}{line})"
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def _lines(text: IO[str]) -> Iterator[tuple[int, Any]]:
    """The value on each line, or what is wrong with it."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS), ""), start=1):
        if len(line) == MAX_RECORD_CHARACTERS and not line.endswith("\n"):
            yield number, ValueError(f"longer than the limit of {MAX_RECORD_CHARACTERS:,} characters")
            while line and not line.endswith("\n"):
                line = text.readline(_CHUNK)
        elif line := line.strip(" \t\n,\ufeff"):  # Joined files leave byte order marks inside.
            try:
                line.encode()
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                yield number, error


def values(
    buffer: str, read: Callable[[int], str] | None = None, decoder: json.JSONDecoder = _DECODER
) -> Iterator[tuple[int, Any]]:
    """The values that follow each other in a text, or what is wrong with one, each with its first line.

    `read` gives more of the text. An array is then streamed too, item by item.
    """
    at, line, in_array = 0, 1, False
    while True:
        start = _SEPARATORS.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if read and buffer.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, stop = decoder.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            later = buffer.count("\n", at, getattr(error, "pos", at))
            buffer, at = buffer[at:], 0
            if read and len(buffer) >= MAX_RECORD_CHARACTERS:
                reason = f"not valid JSON, or longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"
            elif read and (more := read(max(_CHUNK, len(buffer)))):  # The value may only be incomplete.
                buffer += more
                continue
            elif buffer:
                reason = _reason(error, f" of line {line + later}" if later else "")
            else:
                return
            yield line, ValueError(f"{reason}, so the rest of the file is skipped" if read else reason)
            return
        try:
            buffer[at:stop].encode()
        except UnicodeError as error:
            value = error
        yield line, value
        line, at = line + buffer.count("\n", at, stop), stop
