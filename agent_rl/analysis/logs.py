"""Reads episodes from any agent's logs, one at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

from etils import epath

from agent_rl import files
from agent_rl.analysis.formats import has_messages, is_message, to_episode
from agent_rl.analysis.json_stream import OnBadLine, read_records
from agent_rl.episode import Episode
from agent_rl.errors import UsageError

MAX_BAD_LINES_AT_START = 1000
MAX_LOOSE_MESSAGES = 100_000
_SUFFIXES = (".jsonl", ".json", ".ndjson")


class Position(str):
    """The id of an episode whose log names no task: its file and line."""


def read_episodes(path: epath.PathLike, on_bad_line: OnBadLine) -> Iterator[Episode]:
    """The episodes in a file, in the files under a folder, or in a run folder.

    What cannot be read is skipped, and `on_bad_line` gets a message that names its file, line and fault.
    Input without a single episode raises `UsageError`.
    """
    path = epath.Path(path).expanduser()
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
    for file in _files(path) if path.is_dir() else [path]:
        name = str(file).removeprefix(f"{path}/") if file != path else file.name
        for position, record in _conversations(file, skip):
            try:
                episode = to_episode(record, default_id=Position(f"{name}:{position}"))
            except (ValueError, RecursionError, OverflowError) as error:
                skip(f"{file}:{position}: {error}")
            else:
                found = True
                yield episode
    if not found:
        raise _no_episodes(f"{path} holds", faults)


def _no_episodes(subject: str, faults: list[str]) -> UsageError:
    first = f" The first fault is {faults[0]}." if faults else ""
    return UsageError(
        f"{subject} no episodes.{first} Give JSON Lines or a JSON array of conversations in OpenAI, "
        f"Anthropic or ShareGPT form, or a folder of {', '.join(_SUFFIXES)} files."
    )


def _files(folder: epath.Path) -> Iterator[epath.Path]:
    paths = files.walk(folder, _episodes_of_a_run)
    return (path for path in paths if path.name.lower().removesuffix(".gz").endswith(_SUFFIXES))


def _episodes_of_a_run(folder: epath.Path) -> epath.Path:
    is_run = (folder / "config.json").exists() and (folder / "episodes").is_dir()
    return folder / "episodes" if is_run else folder


def _conversations(file: epath.Path, on_bad_line: OnBadLine) -> Iterator[tuple[str, Any]]:
    """Each conversation with its position: the line, and its number there if the line holds several."""
    records = read_records(file, on_bad_line)
    start = list(itertools.islice(records, 2))
    records = itertools.chain(start, records)
    if len(start) == 2 and all(is_message(value) for _, value in start):  # The file is one conversation.
        messages = [value for _, value in itertools.islice(records, MAX_LOOSE_MESSAGES + 1)]
        if len(messages) > MAX_LOOSE_MESSAGES:
            on_bad_line(f"{file}:1: one conversation of more than {MAX_LOOSE_MESSAGES:,} messages")
        else:
            yield str(start[0][0]), messages
        return
    for line, values in itertools.groupby(records, key=lambda record: record[0]):
        conversations = (conversation for _, value in values for conversation in _unwrap(value))
        for number, conversation in enumerate(conversations, start=1):
            yield str(line) if number == 1 else f"{line}#{number}", conversation


def _unwrap(value: Any) -> list[Any]:
    """The conversations in a list of them, or in an object around one such as `{"data": [...]}`."""
    for inner in value.values() if isinstance(value, dict) and not has_messages(value) else [value]:
        if isinstance(inner, list) and inner:
            first = inner[0]
            if isinstance(first, dict) and has_messages(first):
                return inner
            if isinstance(first, list) and first and is_message(first[0]):
                return inner
    return [value]
