"""Our tool syntax, for templates that have none: a short listing, and calls as lines of Python."""

import ast
import json
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from agent_rl.chat.calls import MAX_CALL_CHARACTERS, Listed, find, plain_json
from agent_rl.chat.messages import shown_tools, text_of
from agent_rl.episode import Action, Message, Tool, ToolCall
from agent_rl.schemas import members, parameters_of, properties_of

_WORD = r"[\w.$-]+"
_STRING = "|".join(rf"{quote}(?:\\.|.)*?(?:{quote}|$)" for quote in ('"""', "'''", '"', "'"))
_KEYWORD = re.compile(rf"({_STRING}|{_WORD})(\s*=)?")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_TYPE_NAMES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "object": "dict"}
_parsing = threading.Lock()
"""Two threads inside `catch_warnings` at once could leave the process's warnings off for good."""


class Compact(Listed):
    """`find_order("Ann")` or `refund(order=7, notify=true)`, one call to a line."""

    opening = re.compile(r"^[ \t]*(\w[\w.-]*)\(", re.MULTILINE)

    def listing(self) -> str:
        lines = ["Tools:"]
        for function in self._functions:
            line = f"{function['name']}({_fields(parameters_of(function))})"
            description = _description(function)
            lines.append(f"{line}: {description}" if description else line)
        return "\n".join(lines)

    def spell(self, call: ToolCall) -> str:
        if call.error:
            return f"{call.name}({call.raw}"  # Left open, so that it reads back as malformed.
        if len(call.arguments) == 1 and list(call.arguments) == list(self._parameters.get(call.name, ())):
            return f"{call.name}({_literal(*call.arguments.values())})"
        keywords = (f"{_key(key)}={_literal(value)}" for key, value in call.arguments.items())
        return f"{call.name}({', '.join(keywords)})"

    def read(self, text: str, opening: re.Match[str]) -> tuple[list[ToolCall], int]:
        name, rest = opening[1], text[opening.end() : find(text, "\n", opening.end())]
        try:
            call = ToolCall(name, self._arguments(name, rest))
        except ValueError as error:
            call = ToolCall(name, error=str(error), raw=f"{name}({rest}".strip())
        return [call], opening.end() + len(rest)

    def _arguments(self, name: str, rest: str) -> dict[str, Any]:
        if len(rest) > MAX_CALL_CHARACTERS:
            raise ValueError(f"the call is longer than {MAX_CALL_CHARACTERS} characters")
        try:
            values, keywords = _evaluate(rest)
        except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
            raise ValueError('write the call on one line, with literal values: name(key="value")') from None
        # An unknown tool is the environment's to refuse, so its values get stand-in names.
        names = list(self._parameters.get(name, (f"arg{index}" for index in range(len(values)))))
        if len(values) > len(names):
            raise ValueError(f"too many arguments for {name}({', '.join(names)})")
        pairs = [*zip(names, values, strict=False), *keywords]
        if len(dict(pairs)) < len(pairs):
            raise ValueError("an argument is given twice")
        return dict(pairs)


def compact_texts(messages: Sequence[Message], tools: Sequence[Tool]) -> list[str]:
    """The texts of a conversation as the compact syntax shows them, to train a vocabulary on."""
    syntax = Compact(shown_tools(tools))
    texts = [syntax.listing()] if tools else []
    for message in messages:
        texts.append(syntax.write(Action.from_message({**message, "content": text_of(message)})))
    return texts


def _evaluate(rest: str) -> list[Any]:
    """The positional values and the keyword pairs in what follows a call's opening bracket."""
    keys = []

    def rename(match: re.Match[str]) -> str:
        # JSON schemas allow names that Python does not, such as `from` and `max-age`.
        if not match[2]:
            return match[0]
        keys.append(ast.literal_eval(match[1]) if match[1][0] in "\"'" else match[1])
        return f"k{len(keys)}="

    with _parsing, warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes such as "\d".
        call = ast.parse("f(" + _KEYWORD.sub(rename, rest).rstrip(), mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise ValueError("not one call")
    values = [_value(node) for node in call.args]
    return plain_json([values, list(zip(keys, (_value(k.value) for k in call.keywords), strict=True))])


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _value(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonConstants().visit(node))


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _key(name: str) -> str:
    return name if re.fullmatch(_WORD, name) else _literal(name)


def _description(schema: Mapping[str, Any]) -> str:
    return " ".join(str(schema.get("description") or "").split())


def _fields(schema: Mapping[str, Any]) -> str:
    fields = []
    for name, field in properties_of(schema).items():
        text = _key(name) + ("" if name in members(schema, "required") else "?")
        if (kind := _type(field)) != "str":
            text += f": {kind}"
        if isinstance(field, Mapping) and (description := _description(field)):
            text += f" ({description})"
        fields.append(text)
    return ", ".join(fields)


def _type(schema: Any) -> str:
    if not isinstance(schema, Mapping):
        return "any"
    if "enum" in schema or "const" in schema:
        return "|".join(map(_literal, members(schema, "enum") or [schema.get("const")]))
    if options := members(schema, "anyOf") or members(schema, "oneOf"):
        return "|".join(map(_type, options))
    kind = schema.get("type", "object" if schema.get("properties") else "any")
    if isinstance(kind, list):
        return "|".join(_type({**schema, "type": one}) for one in kind)
    if kind == "array":
        items = schema.get("prefixItems") or schema.get("items")
        return f"[{', '.join(map(_type, items)) if isinstance(items, list) else _type(items)}]"
    if kind == "object" and schema.get("properties"):
        return f"{{{_fields(schema)}}}"
    return _TYPE_NAMES.get(str(kind)) or str(kind)
