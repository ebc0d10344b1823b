"""Whole-file writes and versioned JSON documents, on a disk or in an object store."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from typing import Any

from etils import epath

from agent_rl.errors import UsageError

FORMAT_VERSION = 1
"""Of a run folder's `config.json`, and of its checkpoints."""


def is_remote(path: epath.Path) -> bool:
    return "://" in str(path)


def absolute(path: epath.PathLike) -> epath.Path:
    path = epath.Path(path).expanduser()
    return path if is_remote(path) else epath.Path(os.path.abspath(path))


@contextlib.contextmanager
def writing(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error}. Free some space or mend the permissions; the same command then "
            "resumes from the last checkpoint."
        ) from error


def replace(path: epath.Path, text: str) -> None:
    """Readers see the old file or the new one. An object store does that by itself."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_remote(path):
            path.write_bytes(text.encode())
            return
        partial = path.with_name(f".{path.name}.partial")
        with open(partial, "wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)


def append(path: epath.Path, text: str) -> None:
    """An object store cannot append, so there the file is written again."""
    if is_remote(path):
        replace(path, (path.read_bytes().decode() if path.exists() else "") + text)
        return
    with writing(path), open(path, "ab") as file:
        file.write(text.encode())


def json_line(row: dict[str, Any]) -> str:
    """Strict JSON has no NaN, so that becomes null."""
    plain = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
    return json.dumps(plain) + "\n"


def write_document(path: epath.Path, document: dict[str, Any]) -> None:
    replace(path, json.dumps({"format_version": FORMAT_VERSION, **document}, indent=1) + "\n")


def read_document(path: epath.Path) -> dict[str, Any]:
    """Raises a plain `ValueError` if it is damaged, for the caller to name the cure."""
    document = json.loads(path.read_bytes())
    if not isinstance(document, dict) or type(document.get("format_version")) is not int:
        raise ValueError("it has no format_version")
    if document["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {document['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade agent_rl."
        )
    return document
