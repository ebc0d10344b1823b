"""What a tool-call syntax is, and the plain JSON that every call holds."""

import abc
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from agent_rl.episode import Action, Tool, ToolCall
from agent_rl.schemas import parameters_of, properties_of

MAX_CALL_CHARACTERS = 100_000
_DECODER = json.JSONDecoder(strict=False)  # Models put real line breaks in strings.
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False)


class Syntax(abc.ABC):
    """A way to write calls of `tools` in a reply. Their schemas must be plain."""

    opening: re.Pattern[str]
    """Matches where a call starts."""
    markers: tuple[str, ...] = ()
    """The control tokens that belong to this syntax."""
    parallel = True
    """Whether its templates take several calls in one message."""
    results_need_calls = False
    """Whether its templates refuse a tool result that follows no well-formed call."""
    ends_turn = ""
    """A token with which its models end a call, where their templates write the usual end marker."""
    opens_results = ""
    """The token that follows the calls, if their results are part of the same turn. It ends a reply."""
    call_id: re.Pattern[str] | None = None
    """Finds the ids that a model gives its calls, and expects to see again in their results."""

    def __init__(self, tools: Sequence[Tool] = ()):
        self._functions = [tool.get("function", tool) for tool in tools]
        self._parameters: dict[str, dict[str, Any]] = {
            function["name"]: properties_of(parameters_of(function)) for function in self._functions
        }

    @abc.abstractmethod
    def read(self, text: str, opening: re.Match[str]) -> tuple[list[ToolCall], int]:
        """The calls that start at `opening`, and where they end. No calls means it is text after all."""

    @abc.abstractmethod
    def spell(self, call: ToolCall) -> str:
        """One call as text."""

    def parse(
        self, text: str, counts: Callable[[ToolCall, int], bool] = lambda call, start: True
    ) -> tuple[str, tuple[ToolCall, ...]]:
        """A reply's text without its calls, and the calls. One that `counts` turns down stays text."""
        prose: list[str] = []
        calls: list[ToolCall] = []
        kept = position = 0
        while opening := self.opening.search(text, position):
            found, position = self.read(text, opening)
            if found and counts(found[0], opening.start()):
                prose.append(text[kept : opening.start()])
                calls += found
                kept = position
        parts = (part.strip() for part in [*prose, text[kept:]])
        return "\n".join(filter(None, parts)), tuple(calls)

    def write(self, action: Action) -> str:
        """A reply's text and calls. A malformed call stays as the model wrote it."""
        calls = [call.raw if self.opening.match(call.raw) else self.spell(call) for call in action.calls]
        return "\n".join([action.text, *calls] if action.text else calls)


class Listed(Syntax):
    """A syntax that needs nothing of a template. Calls and results are the text of plain messages."""

    @abc.abstractmethod
    def listing(self) -> str:
        """The tools, for the system message."""


def plain_json(value: Any) -> Any:
    """`value` as plain JSON data. Raises ValueError or TypeError for what a log could not hold."""
    value = json.loads(json.dumps(value, allow_nan=False))
    json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair has no UTF-8 form.
    return value


def json_at(text: str, start: int) -> tuple[Any, int]:
    """The JSON value at `start` and its end, or None."""
    window = text[start : start + MAX_CALL_CHARACTERS]
    try:
        value, end = _DECODER.raw_decode(window, len(window) - len(window.lstrip()))
        _ENCODER.encode(value).encode()  # NaN and half a surrogate pair are no plain JSON.
        return value, start + end
    except (ValueError, RecursionError):
        return None, start


def find(text: str, needle: str, start: int) -> int:
    """Where `needle` is, or else the end of `text`."""
    index = text.find(needle, start)
    return len(text) if index < 0 else index
