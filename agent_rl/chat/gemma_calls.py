"""Gemma 4's tool syntax. It is like JSON, but keys are bare and strings stand between two control tokens."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from agent_rl.chat.calls import MAX_CALL_CHARACTERS, Syntax, json_at
from agent_rl.episode import ToolCall
from agent_rl.schemas import properties_of, types_of

_QUOTE = '<|"|>'
_HEAD = re.compile(r"\s*call:([^{<\s]+)\s*(?=\{)")
_CLOSING = re.compile(r"\s*(<tool_call\|>(<\|tool_response>\Z)?|(?=<\|tool_call>)|\Z)")
_BOUNDARY = re.compile(r"<tool_call\|>|(?=<\|tool_call>)|\Z")
_STRING = re.compile(r'<\|"\|>(.*?)<\|"\|>', re.DOTALL)
_KEY = re.compile(r'[^:,{}<"]+')
_WORD = re.compile(r"""[^,{}[\]<"'\n]+""")
_SPACE = re.compile(r"\s*")
_NULLS = ("null", "None")  # Earlier revisions of the template print Python's.


class Gemma(Syntax):
    """`<|tool_call>call:name{key:<|"|>text<|"|>,count:7}<tool_call|>`"""

    opening = re.compile(r"<\|tool_call>")
    markers = ("<|tool_call>", "<tool_call|>", _QUOTE)
    results_need_calls = True
    opens_results = "<|tool_response>"

    def read(self, text: str, opening: re.Match[str]) -> tuple[list[ToolCall], int]:
        if head := _HEAD.match(text, opening.end()):
            reader = _Reader(text[head.end() : head.end() + MAX_CALL_CHARACTERS])
            try:
                arguments = reader.value({"properties": self._parameters.get(head[1], {})})
                if closing := _CLOSING.match(text, head.end() + reader.position):
                    return [ToolCall(head[1], arguments)], closing.end()
            except (ValueError, RecursionError):
                pass
        end = next(_BOUNDARY.finditer(text, opening.end())).end()
        error = "write call:name{key:value}, with each key once and each string between quotation tokens"
        return [ToolCall(head[1] if head else "", error=error, raw=text[opening.start() : end].strip())], end

    def spell(self, call: ToolCall) -> str:
        arguments = "{{" + call.raw if call.error else _spelled(call.arguments)  # It stays malformed.
        return f"<|tool_call>call:{call.name}{arguments}<tool_call|>"


class _Reader:
    """Raises ValueError at the first fault."""

    def __init__(self, text: str):
        self._text, self.position = text, 0

    def value(self, schema: Any) -> Any:
        """A value without quotes is text if its schema allows nothing else, as for a postcode."""
        schema = schema if isinstance(schema, Mapping) else {}
        if self._skip("{"):
            pairs = self._items("}", lambda: self._pair(properties_of(schema)))
            if len(dict(pairs)) < len(pairs):
                raise ValueError("a key is given twice")
            return dict(pairs)
        if self._skip("["):
            return self._items("]", lambda: self.value(schema.get("items")))
        if (string := self._string()) is not None:
            return string
        word = self._take(_WORD)[0].strip()
        if word in _NULLS:
            return None
        if types_of(schema) - {"null"} == {"string"}:
            return word
        value, end = json_at(word, 0)
        if end < len(word):
            raise ValueError("a string lacks its quotes")
        return value

    def _pair(self, schemas: Mapping[str, Any]) -> tuple[str, Any]:
        if (key := self._string()) is None:
            key = self._take(_KEY)[0].strip()
        if not self._skip(":"):
            raise ValueError("a key has no value")
        return key, self.value(schemas.get(key))

    def _items(self, closing: str, read: Callable[[], Any]) -> list[Any]:
        items: list[Any] = []
        while not self._skip(closing):
            if items and not self._skip(","):
                raise ValueError("a comma is missing")
            items.append(read())
        return items

    def _string(self) -> str | None:
        """Models also fall back on JSON's strings."""
        self._take(_SPACE)
        if self._text.startswith(_QUOTE, self.position):
            return self._take(_STRING)[1]
        if not self._text.startswith('"', self.position):
            return None
        string, self.position = json_at(self._text, self.position)
        return string

    def _skip(self, mark: str) -> bool:
        self._take(_SPACE)
        found = self._text.startswith(mark, self.position)
        self.position += found
        return found

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (match := pattern.match(self._text, self.position)):
            raise ValueError(f"expected {pattern.pattern}")
        self.position = match.end()
        return match


def _spelled(value: Any) -> str:
    if isinstance(value, Mapping):
        keys = (key if _KEY.fullmatch(key) and key == key.strip() else _spelled(key) for key in value)
        return "{" + ",".join(f"{k}:{_spelled(v)}" for k, v in zip(keys, value.values(), strict=True)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, str) and _QUOTE not in value:
        return _QUOTE + value + _QUOTE
    return json.dumps(value, ensure_ascii=False)
