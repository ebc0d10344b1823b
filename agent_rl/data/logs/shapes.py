"""Finds the conversations in a stream of JSON values, and the format of each."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from agent_rl.data.logs import chat, plain
from agent_rl.data.logs.formats import FORMATS
from agent_rl.data.logs.interface import FAULTS, Event, EventFormat, Format, Record, RecordFormat
from agent_rl.episode import Episode
from agent_rl.errors import UsageError, unknown

_HEAD = 20
_MAX_DEPTH = 3
_FAMILIES = {
    "openai": ("chat", "request-response"),
    "anthropic": ("chat", "request-response"),
    "sharegpt": ("chat",),
    "llama-factory": ("chat", "request-response", "alpaca"),
    "ms-swift": ("chat", "alpaca"),
    "trl": ("chat", "request-response", "prompt-completion", "alpaca"),
}
"""Names under which people know their files, and the formats that those come in."""
_A_SIDE = re.compile("prompt|input|output|completion|request|response|rejected")
_A_PART = re.compile(f"{_A_SIDE.pattern}|chosen|history|context|messages")
"""Keys that name a part or a side of a conversation, where another would name a task."""
_Found = tuple[int, Record | Episode | Exception]
"""A line, and the conversation that starts there or what is wrong."""


def format_names() -> list[str]:
    return sorted({*_FAMILIES, *(format.name for format in FORMATS)})


class Position(str):
    """The id of an episode whose log names no task: its file and line."""


class Shapes:
    """Reads values in the format of this name, or else in whichever claims them."""

    def __init__(self, name: str | None = None) -> None:
        names = _FAMILIES.get(name or "", (name,))
        self._formats = [format for format in FORMATS if not name or format.name in names]
        if not self._formats:
            raise unknown("format of logs", name or "", format_names())
        self._named = min(self._formats, key=lambda format: names.index(format.name)) if name else None
        """It also gets what it does not claim, and says what is wrong with that."""

    def episodes(
        self, values: Iterator[tuple[int, Any]], source: str, facts: Record
    ) -> Iterator[tuple[str, Episode | str]]:
        """Each episode or fault with its position: the line, and its number there if the line has several.

        `facts` of the file hold for the records that do not state their own.
        """
        last, number = None, 0
        for line, found in self._file(values):
            last, number = line, number + 1 if line == last else 1
            position = str(line) if number == 1 else f"{line}#{number}"
            try:
                if isinstance(found, dict):
                    found = plain.to_episode(_filled(found, facts), Position(f"{source}:{position}"))
            except FAULTS as error:
                found = error
            yield position, found if isinstance(found, Episode) else _cause(found)

    def _file(self, values: Iterator[tuple[int, Any]]) -> Iterator[_Found]:
        head: list[tuple[int, Any]] = []

        def ahead() -> Iterator[Any]:
            for placed in values:
                head.append(placed)
                yield placed[1]

        stream = self._stream_format(ahead())
        if not stream and isinstance(self._named, EventFormat) and head and not self._holds(head[0][1]):
            stream = self._named
        values = itertools.chain(head, values)
        if stream:
            yield from _stream(stream, values)
            return
        for line, value in values:
            yield from self._value(line, value)

    def _format(self, value: Any) -> Format | None:
        if isinstance(value, dict):
            for format in self._formats:
                if format.claims(value) and (isinstance(format, RecordFormat) or not chat.is_whole(value)):
                    return format
        return None

    def _stream_format(self, values: Iterable[Any]) -> EventFormat | None:
        """The first value that is claimed decides, unless it is a bare message, which may be a stray.

        Events among whole conversations are strays too.
        """
        loose = found = None
        for value in itertools.islice(values, _HEAD):
            if found:
                if chat.is_whole(value):
                    return None
            elif (format := self._format(value)) is chat.LOOSE_MESSAGES:
                loose = chat.LOOSE_MESSAGES
            elif isinstance(format, EventFormat):
                found = format
            elif format or (isinstance(value, list) and not loose):
                return None
        return found or loose

    def _is_conversation(self, value: Any) -> bool:
        if isinstance(value, list):
            return self._stream_format(value) is not None
        return isinstance(self._format(value), RecordFormat)

    def _holds(self, value: Any, depth: int = _MAX_DEPTH) -> bool:
        """Whether this is a conversation, or a wrapper of some."""
        if not isinstance(value, list | dict):
            return False
        inner = value.values() if isinstance(value, dict) else value[:_HEAD]
        return self._is_conversation(value) or (depth > 0 and any(self._holds(v, depth - 1) for v in inner))

    def _value(self, line: int, value: Any) -> Iterator[_Found]:
        format = self._stream_format(value) if isinstance(value, list) else self._format(value)
        if isinstance(format, RecordFormat):
            yield from _record(format, line, value)
        elif format and isinstance(value, list):
            yield from _stream(format, ((line, event) for event in value))
        elif not format and self._holds(value):
            if isinstance(value, dict):
                yield from self._wrapper(line, value)
                return
            for inner in value:
                yield from self._value(line, inner)
        elif isinstance(self._named, RecordFormat) and isinstance(value, dict):
            yield from _record(self._named, line, value)
        else:
            keys = f"; its keys are {', '.join(value)!r:.100}" if isinstance(value, dict) else ""
            yield line, ValueError(f"not a conversation in a known format{keys}")

    def _wrapper(self, line: int, wrapper: dict[str, Any]) -> Iterator[_Found]:
        """The conversations in an object around one, or around lists of them such as a data set's splits."""
        held = {key: inner for key, inner in wrapper.items() if self._holds(inner)}
        single = [key for key, inner in held.items() if self._is_conversation(inner)]
        is_alone = len(held) == 1 and not any(
            isinstance(held[key], list) and _A_SIDE.search(key) for key in single
        )
        if not is_alone and any(_A_PART.search(key) for key in single):
            names = " and ".join(f"{key!r:.30}" for key in list(held)[:5])
            yield (
                line,
                ValueError(f"the messages under {names} are parts of a conversation in no known format"),
            )
            return
        facts, system = {}, wrapper.get("system") or wrapper.get("system_prompt")
        if len(held) == 1 == len(single):
            facts, system = chat.outcome(wrapper), system or wrapper.get("instructions")
        for inner in held.values():
            for _, found in self._value(line, inner):
                try:
                    yield (
                        line,
                        _completed(found, wrapper, facts, system) if isinstance(found, dict) else found,
                    )
                except FAULTS as error:
                    yield line, error


def _filled(record: Record, facts: Record) -> Record:
    return record | {key: value for key, value in facts.items() if record.get(key) is None}


def _completed(record: Record, wrapper: dict[str, Any], facts: Record, system: Any) -> Record:
    """The record with what only its wrapper says."""
    chat.check_nothing_is_left(wrapper, record["messages"])
    record, tools = _filled(record, facts), wrapper.get("tools")
    are_names = isinstance(tools, list) and all(isinstance(one, str) and "{" not in one for one in tools)
    if not (record.get("tools") or are_names):
        record["tools"] = chat.objects(tools, "tools")
    if isinstance(system, str) and record["messages"] and record["messages"][0]["role"] != "system":
        record["messages"] = [{"role": "system", "content": system}, *record["messages"]]
    return record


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
