"""Qwen3-Coder's tool syntax. Its values have no quotes, so the tool's schema says what type they are."""

import ast
import json
import re
import warnings
from typing import Any

from agent_rl.chat.calls import MAX_CALL_CHARACTERS, Syntax, json_at, plain_json
from agent_rl.episode import ToolCall
from agent_rl.schemas import type_name, types_of

_HEAD = re.compile(r"\s*<function=([^<>\s]+)>")
_OBJECT = re.compile(r"\s*\{")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>")
# A value that runs into the next parameter or call has lost its closing tag.
_VALUE_END = re.compile(
    r"(</parameter>)(?=\s*(?:<parameter=|</function>))|(?:\n|<tool_call>\s*)<(?:parameter|function)="
)
_CLOSING = re.compile(r"\s*</function>(\s*</tool_call>)?")
_BOUNDARY = re.compile(r"</function>(\s*</tool_call>)?|</tool_call>|(?=<tool_call>)|\Z")
_JSON_TYPES = {"integer", "number", "boolean", "array", "object", "null"}
_PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}


class Xml(Syntax):
    """`<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`

    The outer tags may be missing, as in OpenHands' prompts. Llama 3.1 puts a JSON object in `<function>`.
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
        if _OBJECT.match(text, head.end()):
            given, position = json_at(text, head.end())
            return given or {}, position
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
    """The value of the schema's type that `text` spells. Failing that, the tool gets the text."""
    kinds = {_PYTHON_TYPES.get(kind, kind) for kind in types_of(schema)}
    if kinds == {"string"}:
        return text
    if "number" in kinds:
        kinds.add("integer")
    if not kinds & _JSON_TYPES:  # Any value fits, or the type has a name of the author's own.
        kinds = _JSON_TYPES
    try:
        value = _literal(text.strip())
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        return text
    if isinstance(value, float) and value.is_integer() and "number" not in kinds:
        value = int(value)
    return value if type_name(value) in kinds - {"string"} else text


def _literal(text: str) -> Any:
    """JSON, or Python's spelling of it: the templates print `True` and `None`."""
    try:
        return plain_json(json.loads(text, strict=False))
    except ValueError:
        if text not in ("True", "False", "None") and not text.startswith(("[", "{")):
            raise
        with warnings.catch_warnings(action="ignore"):
            return plain_json(ast.literal_eval(text))


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)
