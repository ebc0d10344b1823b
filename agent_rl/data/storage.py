"""Whole-file writes and versioned JSON documents, on a disk or in an object store."""

import contextlib
import importlib.util
import json
import math
import os
from collections.abc import Iterator
from typing import Any

from etils import epath
from etils.epath import backend

from agent_rl import files
from agent_rl.errors import UsageError, missing_extra
from agent_rl.versions import FORMAT_VERSION, check_version, stamped


def is_remote(path: epath.Path) -> bool:
    return "://" in str(path)


def absolute(path: epath.PathLike) -> epath.Path:
    """Every path to a run comes through here before it is read."""
    if "://" not in os.fspath(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    if not os.fspath(path).startswith("gs://"):
        raise UsageError(f"{path} is neither on a disk nor on gs://. Mount its store, and name the mount.")
    if not importlib.util.find_spec("gcsfs"):
        raise missing_extra(str(path), "gcs")
    # gcsfs would keep each listing for ever, and so miss what TensorStore and other hosts write.
    listings = backend.fsspec_backend.fs(path).dircache
    listings.use_listings_cache = False
    listings.clear()
    return epath.Path(path)


@contextlib.contextmanager
def writing(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if not is_remote(path) and not isinstance(error, OSError):  # A store's errors have no one class.
            raise
        cure = "Check the bucket, its quota and" if is_remote(path) else "Free some space or mend"
        raise UsageError(
            f"Cannot write {path}: {error}. {cure} the permissions, and give the same command again. A run "
            "resumes from its last checkpoint."
        ) from error


def replace(path: epath.Path, content: str | bytes) -> None:
    """Readers see the old file or the new one. An object store does that by itself."""
    with writing(path):
        if is_remote(path):
            path.write_bytes(_encoded(content))
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        try:
            _write_through(partial, "wb", content)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def append(path: epath.Path, content: str | bytes) -> None:
    """An object store cannot append, so there the file is written again."""
    with writing(path):
        if is_remote(path):
            path.write_bytes((path.read_bytes() if path.exists() else b"") + _encoded(content))
        else:
            _write_through(path, "ab", content)


def remove_tree(path: epath.Path) -> None:
    """A bucket with objects that stand for folders can need a second pass."""
    path.rmtree(missing_ok=True)
    if is_remote(path) and path.exists():
        path.rmtree(missing_ok=True)


def _write_through(path: epath.Path, mode: str, content: str | bytes) -> None:
    with open(path, mode) as file:
        file.write(_encoded(content))
        file.flush()
        os.fsync(file.fileno())


def _encoded(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def json_line(row: dict[str, Any]) -> str:
    """Strict JSON has no NaN, so that becomes null."""
    plain = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
    return json.dumps(plain) + "\n"


def write_document(path: epath.Path, document: dict[str, Any], version: int = FORMAT_VERSION) -> None:
    replace(path, json.dumps(stamped(document, version), indent=1) + "\n")


def read_document(
    path: epath.Path, limit: int = files.MAX_SETTINGS_BYTES, latest: int = FORMAT_VERSION
) -> dict[str, Any]:
    """Raises a plain `ValueError` if it is damaged, for the caller to name the cure."""
    if not path.exists():
        raise ValueError(f"there is no {path.name}")
    try:
        document = json.loads(files.read_bytes(path, limit))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict) or type(document.get("format_version")) is not int:
        raise ValueError("it has no format_version")
    check_version(document["format_version"], path, latest)
    return document
