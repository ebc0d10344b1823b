"""Reads episodes from any agent's logs, one at a time."""

from collections.abc import Iterator
from typing import Any

from etils import epath

from agent_rl.data import parquet, records
from agent_rl.data.json_stream import OnBadLine
from agent_rl.data.logs import folders
from agent_rl.data.logs.shapes import Shapes
from agent_rl.episode import Episode
from agent_rl.errors import UsageError

MAX_BAD_LINES_AT_START = 1000


def read_episodes(
    path: epath.PathLike, on_bad_line: OnBadLine, format: str | None = None
) -> Iterator[Episode]:
    """The episodes in a file, in the files under a folder, or in a run folder.

    What cannot be read is skipped, and `on_bad_line` gets a message that names its file, line and fault.
    Input without a single episode raises `UsageError`. Without a `format`, the shape decides.
    """
    path = epath.Path(path).expanduser()
    shapes = Shapes(format)
    faults: list[str] = []
    found = False

    def skip(message: str) -> None:
        on_bad_line(message)
        if not found:
            faults.append(message)
            if len(faults) == MAX_BAD_LINES_AT_START:
                raise _no_episodes(f"The first {len(faults):,} lines of {path} hold", faults)

    if not path.exists():
        raise UsageError(f"There is no file or folder {path}. Check the path.")
    for file in folders.logs(path) if path.is_dir() else [path]:
        if file.suffix == ".eval":
            skip(f"{file}:1: an Inspect archive; run `inspect log convert FOLDER --to json --output-dir OUT`")
            continue
        try:
            facts = folders.outcome(file) | {"padded": file.suffix.lower() == parquet.SUFFIX}
        except ValueError as error:
            skip(f"{file}:1: {error}")
            continue
        name = str(file).removeprefix(f"{path}/") if file != path else file.name
        for position, episode in shapes.episodes(_values(file, skip), name, facts):
            if isinstance(episode, str):
                skip(f"{file}:{position}: {episode}")
            else:
                found = True
                yield episode
    if not found:
        raise _no_episodes(f"{path} holds", faults)


def _values(log: epath.Path, on_bad_line: OnBadLine) -> Iterator[tuple[int, Any]]:
    for file in folders.events(log) if log.is_dir() else [log]:
        yield from records.read(file, on_bad_line)


def _no_episodes(subject: str, faults: list[str]) -> UsageError:
    first = f" The first fault is {faults[0]}." if faults else ""
    return UsageError(
        f"{subject} no episodes.{first} Give conversations in a format that docs/logs.md lists, "
        f"or a folder of {', '.join(folders.SUFFIXES)} files."
    )
