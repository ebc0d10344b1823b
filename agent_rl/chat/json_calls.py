"""The tool syntaxes that write JSON: Hermes (Qwen), SmolLM2, Llama 3 and Mistral."""

import json
import re
from typing import Any

from agent_rl.chat.calls import Listed, Syntax, find, json_at
from agent_rl.episode import Action, ToolCall

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")


class Hermes(Syntax):
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`"""

    opening = re.compile("<tool_call>")
    markers = ("<tool_call>", "</tool_call>")
    _closing = re.compile(r"\s*(</tool_call>|(?=<tool_call>)|\Z)")
    _boundary = re.compile(r"</tool_call>|(?=<tool_call>)|\Z")

    def read(self, text: str, opening: re.Match[str]) -> tuple[list[ToolCall], int]:
        value, end = json_at(text, opening.end())
        if (calls := self._calls(value)) is not None and (closing := self._closing.match(text, end)):
            return calls, closing.end()
        end = next(self._boundary.finditer(text, opening.end())).end()
        return [_malformed(text[opening.start() : end])], end

    def spell(self, call: ToolCall) -> str:
        return f"<tool_call>\n{_as_json(call, 'arguments')}\n</tool_call>"

    def _calls(self, value: Any) -> list[ToolCall] | None:
        return _calls([value])


class JsonList(Hermes, Listed):
    """`<tool_call>[{"name": ..., "arguments": {...}}, ...]</tool_call>`, which SmolLM2-1.7B has learnt."""

    def listing(self) -> str:
        tools = [{"type": "function", "function": function} for function in self._functions]
        return (
            f"These functions are your tools:\n<tools>{json.dumps(tools, ensure_ascii=False)}</tools>\n\n"
            "To call one or more of them, reply in exactly this format and with no other text:\n"
            '<tool_call>[{"name": "function_name", "arguments": {"parameter": "value"}}, ...]</tool_call>'
        )

    def spell(self, call: ToolCall) -> str:
        return f"<tool_call>[{_as_json(call, 'arguments')}]</tool_call>"

    def write(self, action: Action) -> str:
        if len(action.calls) < 2 or any(call.error for call in action.calls):
            return super().write(action)
        calls = ", ".join(_as_json(call, "arguments") for call in action.calls)
        return f"{action.text}\n<tool_call>[{calls}]</tool_call>".removeprefix("\n")

    def _calls(self, value: Any) -> list[ToolCall] | None:
        """An empty list is the model's way to say that it makes no call."""
        return _calls(value if isinstance(value, list) else [value])


class Llama(Syntax):
    """`{"name": ..., "parameters": {...}}` at the start of a line. Other JSON is an answer."""

    opening = re.compile(
        r'(?:<\|python_tag\|>|^|(?<=\});) *(?=\{\s*"(?:name"|type":\s*"function"))|<\|python_tag\|>',
        re.MULTILINE,
    )
    markers = ("<|python_tag|>",)
    parallel = False
    ends_turn = "<|eom_id|>"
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
    call_id = re.compile(r'(?:\}, ?"id": ?"|\[CALL_ID\])(\w+)')

    def read(self, text: str, opening: re.Match[str]) -> tuple[list[ToolCall], int]:
        values, end = json_at(text, opening.end())
        if isinstance(values, list) and (calls := _calls(values)):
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


def _calls(values: list[Any]) -> list[ToolCall] | None:
    """None unless every value is a call."""
    calls = [call for call in map(_call, values) if call]
    return calls if len(calls) == len(values) else None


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
