"""What a tool-call syntax is, and those that write JSON: Hermes (Qwen), Llama 3 and Mistral."""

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
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")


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


class Hermes(Syntax):
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`"""

    opening = re.compile("<tool_call>")
    markers = ("<tool_call>", "</tool_call>")
    _closing = re.compile(r"\s*(</tool_call>|(?=<tool_call>)|\Z)")
    _boundary = re.compile(r"</tool_call>|(?=<tool_call>)|\Z")

    def read(self, text: str, opening: re.Match[str]) -> tuple[list[ToolCall], int]:
        value, end = json_at(text, opening.end())
        if (call := _call(value)) and (closing := self._closing.match(text, end)):
            return [call], closing.end()
        end = next(self._boundary.finditer(text, opening.end())).end()
        return [_malformed(text[opening.start() : end])], end

    def spell(self, call: ToolCall) -> str:
        return f"<tool_call>\n{_as_json(call, 'arguments')}\n</tool_call>"


class Llama(Syntax):
    """`{"name": ..., "parameters": {...}}` at the start of a line. Other JSON is an answer."""

    opening = re.compile(
        r'(?:<\|python_tag\|>|^|(?<=\});) *(?=\{\s*"(?:name"|type":\s*"function"))|<\|python_tag\|>',
        re.MULTILINE,
    )
    markers = ("<|python_tag|>",)
    parallel = False
    _signs = (*markers, '"parameters"', '"arguments"')

    def read(self, text: str, opening: re.Match[str]) -> tuple[list[ToolCall], int]:
        value, end = json_at(text, opening.end())
        if value is None:
            end = find(text, "\n", opening.end())
            bad = _malformed(text[opening.start() : end].lstrip("; "))
            meant = self._may_name_a_tool(bad) or any(sign in bad.raw for sign in self._signs)
            return [bad] if meant else [], end
        call = _call(value)
        if call and (self._may_name_a_tool(call) or value.keys() & {"parameters", "arguments"}):
            # With a description, it is a tool's definition that the reply quotes.
            return [] if "description" in value else [call], end
        return [], end

    def spell(self, call: ToolCall) -> str:
        return _as_json(call, "parameters")

    def _may_name_a_tool(self, call: ToolCall) -> bool:
        return not self._parameters or call.name in self._parameters


class MistralList(Syntax):
    """`[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]`"""

    opening = re.compile(r"\[TOOL_CALLS\]")
    markers: tuple[str, ...] = ("[TOOL_CALLS]",)
    results_need_calls = True

    def read(self, text: str, opening: re.Match[str]) -> tuple[list[ToolCall], int]:
        values, end = json_at(text, opening.end())
        calls = [call for call in map(_call, values) if call] if isinstance(values, list) else []
        if calls and len(calls) == len(values):
            return calls, end
        return self._give_up(text, opening)

    def spell(self, call: ToolCall) -> str:
        return f"[TOOL_CALLS][{_as_json(call, 'arguments')}]"

    def _give_up(self, text: str, opening: re.Match[str]) -> tuple[list[ToolCall], int]:
        end = find(text, "[TOOL_CALLS]", opening.end())
        return [_malformed(text[opening.start() : end])], end


class MistralArgs(MistralList):
    """`[TOOL_CALLS]name[ARGS]{...}`"""

    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    _head = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")

    def read(self, text: str, opening: re.Match[str]) -> tuple[list[ToolCall], int]:
        if head := self._head.match(text, opening.end()):
            arguments, end = json_at(text, head.end())
            if arguments is not None:
                return [_with_arguments(head[1], arguments)], end
        return self._give_up(text, opening)

    def spell(self, call: ToolCall) -> str:
        return f"[TOOL_CALLS]{call.name}[ARGS]{_arguments_text(call)}"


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


def _call(value: Any) -> ToolCall | None:
    """The call in a JSON value. None if it has no name, or if its arguments may be under an unknown key."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not value.get("name") or not isinstance(value["name"], str):
        return None
    given = [value[key] for key in _ARGUMENT_KEYS if value.get(key) not in (None, "")]
    if not given and value.keys() - {"name", "id", "type", *_ARGUMENT_KEYS}:
        return None
    return _with_arguments(value["name"], given[0] if given else {})


def _with_arguments(name: str, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):  # Some models write them as JSON text, as OpenAI's API does.
        inner, end = json_at(arguments, 0)
        if isinstance(inner, dict) and not arguments[end:].strip():
            arguments = inner
    if isinstance(arguments, dict):
        return ToolCall(name, arguments)
    raw = json.dumps(arguments, ensure_ascii=False)
    return ToolCall(name, error="the arguments are not a JSON object", raw=raw)


def _malformed(raw: str) -> ToolCall:
    name = re.search(r'"name":\s*"([\w.-]+)"|\]([\w.-]+)\[', raw)
    error = "the call is not valid JSON with a name and arguments"
    if not Action.from_message({"tool_calls": [{"function": {"name": "", "arguments": raw}}]}).calls[0].error:
        # Bare JSON that is too long, or holds NaN, would read back from a message as sound arguments.
        raw = Llama.markers[0] + raw.strip()
    return ToolCall((name[1] or name[2]) if name else "", error=error, raw=raw.strip())


def _arguments_text(call: ToolCall) -> str:
    return call.raw if call.error else json.dumps(dict(call.arguments), ensure_ascii=False)


def _as_json(call: ToolCall, key: str) -> str:
    return f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "{key}": {_arguments_text(call)}}}'
