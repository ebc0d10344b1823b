"""What a format of logs is: a module with a `RecordFormat` or an `EventFormat`, listed in `formats.FORMATS`.

A format turns its shape into the plain record, which `plain.to_episode` makes an `Episode`:

    {"messages": [...], "tools": [...], "id": ..., "success": ..., "completion": ..., "reward": ...}

Only `messages` is required. `"padded": True` says that the row went through Arrow, so that nulls in a
call's arguments are not meant. A tool is in OpenAI's or Anthropic's form. A message is one of

    {"role": "system" or "user", "content": TEXT}
    {"role": "assistant", "content": TEXT, "reasoning_content": TEXT, "weight": 0 or 1,
     "tool_calls": [{"id": ..., "function": {"name": TEXT, "arguments": JSON TEXT or OBJECT}}]}
    {"role": "tool", "content": TEXT, "tool_call_id": ..., "name": TEXT}

where all but the role may be absent or None, and other keys are not looked at. A format need not parse
thoughts or calls in a reply's text, match results with calls, or resolve schemas. For a part that is in a
usual chat form it can use `chat.read`, `chat.messages`, `chat.outcome`, `blocks.text` and
`blocks.result_text`.

A format never guesses. What it cannot read rightly raises a ValueError with the cause, and the reader adds
the file and the line. Any other of `FAULTS`, such as the KeyError of a missing key, counts as damage too.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from agent_rl.episode import Episode

Record = dict[str, Any]
"""The plain record of one conversation."""

Event = tuple[int, dict[str, Any]]
"""An object of a stream, with its line."""

FAULTS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)
MAX_EVENTS = 100_000
"""Of one conversation. An `EventFormat` refuses a longer one, so that memory stays bounded."""


@dataclasses.dataclass(frozen=True)
class RecordFormat:
    """A format in which each JSON object stands alone."""

    name: str
    claims: Callable[[dict[str, Any]], bool]
    """Whether an object has this shape. It is asked of every object, so it is quick and never raises."""
    read: Callable[[Any], Record | Episode]
    """The conversation in the object, or in one part of it."""
    split: Callable[[dict[str, Any]], Iterable[Any]] = lambda value: (value,)
    """The parts of an object that holds several conversations. A bad part does not lose the others."""


@dataclasses.dataclass(frozen=True)
class EventFormat:
    """A format in which a file, or a list inside one, is a stream of events."""

    name: str
    claims: Callable[[dict[str, Any]], bool]
    """Whether an object is an event of this format. One among the first 20 of a stream claims all of it."""
    read: Callable[[Iterator[Event]], Iterable[tuple[int, Record | ValueError]]]
    """Each conversation with its first line, or what is wrong with it with the line of the fault.

    An error that is raised instead is put down to the last event taken, and ends the stream.
    """


Format = RecordFormat | EventFormat
