"""Finds the conversations in a stream of JSON values, and the format of each."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from agent_rl.data.logs import plain
from agent_rl.data.logs.formats import FORMATS
from agent_rl.data.logs.interface import FAULTS, Event, EventFormat, Record, RecordFormat
from agent_rl.episode import Episode
from agent_rl.errors import UsageError, unknown

_HEAD = 20
_MAX_DEPTH = 3
_Found = tuple[int, Record | Episode | Exception]
"""A line, and the conversation that starts there or what is wrong."""


class Position(str):
    """The id of an episode whose log names no task: its file and line."""


class Shapes:
    """Reads values in the format of this name, or else in whichever claims them."""

    def __init__(self, name: str | None = None) -> None:
        formats = [format for format in FORMATS if name in (None, format.name)]
        if not formats:
            raise unknown("format of logs", name, {format.name for format in FORMATS})
        self._name = name
        self._records = [format for format in formats if isinstance(format, RecordFormat)]
        self._streams = [format for format in formats if isinstance(format, EventFormat)]

    def episodes(self, values: Iterator[tuple[int, Any]], source: str) -> Iterator[tuple[str, Episode | str]]:
        """Each episode or fault with its position: the line, and its number there if the line holds several."""
        last, number = None, 0
        for line, found in self._file(values):
            last, number = line, number + 1 if line == last else 1
            position = str(line) if number == 1 else f"{line}#{number}"
            try:
                if isinstance(found, dict):
                    found = plain.to_episode(found, Position(f"{source}:{position}"))
            except FAULTS as error:
                found = error
            yield position, found if isinstance(found, Episode) else _cause(found)

    def _file(self, values: Iterator[tuple[int, Any]]) -> Iterator[_Found]:
        head = []
        for line, value in itertools.islice(values, _HEAD):
            head.append((line, value))
            if self._record_format(value):
                break
        stream = self._stream_format(value for _, value in head)
        values = itertools.chain(head, values)
        if stream:
            yield from _stream(stream, values)
            return
        for line, value in values:
            yield from self._value(line, value)

    def _record_format(self, value: Any) -> RecordFormat | None:
        if isinstance(value, dict):
            for format in self._records:
                if format.claims(value):
                    return format
        return None

    def _stream_format(self, values: Iterable[Any]) -> EventFormat | None:
        objects = [value for value in values if isinstance(value, dict)]
        if any(map(self._record_format, objects)):
            return None
        return next((format for format in self._streams if any(map(format.claims, objects))), None)

    def _value(self, line: int, value: Any) -> Iterator[_Found]:
        if format := self._record_format(value):
            yield from _record(format, line, value)
        elif isinstance(value, list) and (stream := self._stream_format(value[:_HEAD])):
            yield from _stream(stream, ((line, event) for event in value))
        elif self._holds_conversations(value, _MAX_DEPTH):
            for inner in value if isinstance(value, list) else value.values():
                if isinstance(value, list) or self._holds_conversations(inner, _MAX_DEPTH):
                    yield from self._value(line, inner)
        else:
            yield line, ValueError("not a conversation in a known format")

    def _holds_conversations(self, value: Any, depth: int) -> bool:
        if self._record_format(value) or (isinstance(value, list) and self._stream_format(value[:_HEAD])):
            return True
        inner = (
            value.values() if isinstance(value, dict) else value[:_HEAD] if isinstance(value, list) else ()
        )
        return depth > 0 and any(self._holds_conversations(one, depth - 1) for one in inner)


def _record(format: RecordFormat, line: int, value: dict[str, Any]) -> Iterator[_Found]:
    try:
        for part in format.split(value):
            try:
                yield line, format.read(part)
            except FAULTS as error:
                yield line, error
    except FAULTS as error:
        yield line, error


def _stream(format: EventFormat, values: Iterator[tuple[int, Any]]) -> Iterator[_Found]:
    line = 0

    def events() -> Iterator[Event]:
        nonlocal line
        for line, value in values:
            if not isinstance(value, dict):
                raise ValueError(f"an event must be an object, unlike {value!r:.40}")
            yield line, value

    try:
        yield from format.read(events())
    except UsageError:  # The file cannot be read, or the caller has had enough.
        raise
    except FAULTS as error:
        yield line, error


def _cause(error: Any) -> str:
    return (
        str(error) if isinstance(error, ValueError) else f"a damaged record ({type(error).__name__}: {error})"
    )
