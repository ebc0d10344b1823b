"""Finds and reads users' files, within a limit. docs/limits.md lists each reader's."""

import os
from collections.abc import Callable, Iterator

from etils import epath

from agent_rl.errors import UsageError

MIB = 2**20
MAX_SETTINGS_BYTES = 16 * MIB
"""Of a file that only describes something, such as a config."""
_WRONG_FILE = "Check that it is the right file."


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
