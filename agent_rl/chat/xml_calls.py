"""Qwen3-Coder's tool syntax. Its values have no quotes, so the tool's schema says what type they are."""

import json
import re
from typing import Any

from agent_rl.chat.calls import MAX_CALL_CHARACTERS, Syntax, json_at
from agent_rl.episode import ToolCall
from agent_rl.schemas import type_name, types_of

_HEAD = re.compile(r"\s*<function=([^<>\s]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>")
# A value that runs into the next parameter or call has lost its closing tag.
_VALUE_END = re.compile(r"(</parameter>)(?=\s*(?:<parameter=|</function>))|\n<(?:parameter|function)=")
_CLOSING = re.compile(r"\s*</function>(\s*</tool_call>)?")
_BOUNDARY = re.compile(r"</function>(\s*</tool_call>)?|</tool_call>|(?=<tool_call>)|\Z")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # The templates print these.
_JSON_TYPES = {"integer", "number", "boolean", "array", "object", "null"}
_PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}


class Xml(Syntax):
    """`<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`

    The outer tags may be missing, as they are in OpenHands' prompts.
    """

    opening = re.compile("<tool_call>|^(?=<function=)", re.MULTILINE)
    markers = ("<tool_call>", "</tool_call>")

    def read(self, text: str, opening: re.Match[str]) -> tuple[list[ToolCall], int]:
        head = _HEAD.match(text, opening.end())
        if head:
            arguments, end = self._arguments(text, head)
            if closing := _CLOSING.match(text, end):
                return [ToolCall(head[1], arguments)], closing.end()
        end = next(_BOUNDARY.finditer(text, opening.end())).end()
        error = "write <function=name>, each <parameter=key>value</parameter> once, then </function>"
        return [ToolCall(head[1] if head else "", error=error, raw=text[opening.start() : end].strip())], end

    def spell(self, call: ToolCall) -> str:
        lines = [f"<parameter={key}>\n{_text(value)}\n</parameter>" for key, value in call.arguments.items()]
        body = [call.raw] if call.error else lines
        return "\n".join(["<tool_call>", f"<function={call.name}>", *body, "</function>", "</tool_call>"])

    def _arguments(self, text: str, head: re.Match[str]) -> tuple[dict[str, Any], int]:
        """The well-formed parameters after `head`, and where they end."""
        schemas = self._parameters.get(head[1], {})
        arguments: dict[str, Any] = {}
        position = head.end()
        while (parameter := _PARAMETER.match(text, position)) and (key := parameter[1]) not in arguments:
            end = _VALUE_END.search(text, parameter.end(), head.end() + MAX_CALL_CHARACTERS)
            if not end or not end[1]:
                break
            value = text[parameter.end() : end.start()].removeprefix("\n").removesuffix("\n")
            arguments[key] = _typed(value, schemas[key]) if key in schemas else value
            position = end.end()
        return arguments, position


def _typed(text: str, schema: Any) -> Any:
    """The value of the schema's type that `text` spells. Failing that it is text, which the tool may refuse."""
    kinds = {_PYTHON_TYPES.get(kind, kind) for kind in types_of(schema)}
    if kinds == {"string"}:
        return text
    if "number" in kinds:
        kinds.add("integer")
    if not kinds & _JSON_TYPES:  # Any value fits, or the type has a name of the author's own.
        kinds = _JSON_TYPES
    spelled = _PYTHON_CONSTANTS.get(text.strip(), text.strip())
    value, end = json_at(spelled, 0)
    if isinstance(value, float) and value.is_integer() and "number" not in kinds:
        value = int(value)
    fits = 0 < end == len(spelled) and type_name(value) in kinds - {"string"}
    return value if fits else text


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)
