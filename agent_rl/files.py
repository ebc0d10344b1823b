"""Finds and reads users' files, within a limit. docs/limits.md lists each reader's."""

import io
import json
import logging
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

from etils import epath

from agent_rl.errors import UsageError

MIB = 2**20
MAX_SETTINGS_BYTES = 16 * MIB
"""Of a file that only describes something, such as a config."""
_WRONG_FILE = "Check that it is the right file."
_log = logging.getLogger(__name__)


def check_size(path: epath.Path, limit: int, cure: str = _WRONG_FILE) -> None:
    """Refuses a file of more than `limit` bytes without reading it."""
    try:
        size = epath.Path(path).stat().length
    except OSError as error:
        raise unreadable(path, error) from error
    if size > limit:
        raise UsageError(f"{path} is over the limit of {limit // MIB:,} MiB. {cure}")


def read_bytes(path: epath.Path, limit: int, cure: str = _WRONG_FILE) -> bytes:
    """The file's content, unless it has more than `limit` bytes."""
    check_size(path, limit, cure)
    try:
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error


def decode(data: bytes) -> tuple[str, str]:
    """The text, and its encoding: a form of Unicode, or else what Excel saves in western locales."""
    from bs4 import UnicodeDammit  # Unlike statistical detectors, it never doubts valid UTF-8.

    if not data:
        return "", "utf-8"
    found = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252", "latin-1"])
    return found.unicode_markup or "", found.original_encoding or "utf-8"


def read_text(path: epath.Path, limit: int, cure: str = _WRONG_FILE) -> str:
    """The file's text, with Unix line ends. One that may have been misread is refused."""
    text, encoding = decode(data := read_bytes(path, limit, cure))
    if not encoding.startswith("utf"):
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        if encoding != "cp1252" or not data.decode(errors="ignore").isascii():  # Partly UTF-8 is damaged.
            raise UsageError(f"{path}, line {line}: the text is not UTF-8. Save it as UTF-8.")
        _log.warning("%s, line %d: the text is not UTF-8, so it is read as Windows-1252.", path, line)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def stream_text(file: Any) -> IO[str]:
    """A binary file as Unicode text. Bytes that are none become surrogates, so that a line can be refused."""
    encoding = json.detect_encoding(file.read(4).lstrip(b"\0"))  # Rotating a log can leave zeros.
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors="surrogateescape")


def walk(folder: epath.Path, enter: Callable[[epath.Path], epath.Path] = epath.Path) -> Iterator[epath.Path]:
    """The files under `folder`, by name. Hidden ones, such as macOS's "._" twins, are left out.

    Links are followed, and each folder is searched once. `enter` may name another to search in its place.
    """
    seen = set()

    def search(folder: epath.Path) -> Iterator[epath.Path]:
        if (real := os.path.realpath(folder)) in seen:
            return
        seen.add(real)
        try:
            paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except OSError as error:
            raise unreadable(folder, error) from error
        for path in paths:
            yield from search(enter(path)) if path.is_dir() else [path]

    return search(enter(folder))


def unreadable(path: epath.Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot read {path}: {error.strerror or error}.")
