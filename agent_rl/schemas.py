"""Reads a tool's JSON Schema into the plain form that chat templates and the tool listing can show."""

import json
import urllib.parse
from collections.abc import Mapping
from typing import Any

from agent_rl.episode import Tool

MAX_SCHEMAS = 20_000
"""In one tool. A few references that each name the next one twice expand to millions."""

_DEFINITIONS = ("$defs", "definitions")
_NAMED = frozenset({"properties", "patternProperties", "dependentSchemas"})
_LISTED = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
_NESTED = _LISTED | {
    "items", "additionalItems", "unevaluatedItems", "contains", "additionalProperties",
    "unevaluatedProperties", "propertyNames", "not", "if", "then", "else",
}  # fmt: skip
_ON = (True, "true", "True")
_SWITCHES = (*_ON, False, "false", "False")
_NOTES = frozenset({"title", "description", "default", "examples"})
_SHAPES: dict[str, Any] = {
    "type": (str, list), "description": str, "enum": list, "required": list, "$ref": str,
    **dict.fromkeys(_NAMED, dict), **dict.fromkeys(_LISTED, list),
}  # fmt: skip
_TYPES = {
    str: "string", int: "integer", float: "number", bool: "boolean",
    list: "array", dict: "object", type(None): "null",
}  # fmt: skip


def plain_tool(tool: Any) -> Tool:
    """`tool` in OpenAI's form, with a `plain_schema`. A ValueError says what cannot be read.

    The function may stand alone, as in Anthropic's API and the Responses API. Any level may be JSON text.
    """
    tool = _object(tool, "a tool")
    if tool.get("function") is None:
        tool = {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
    function = {
        "parameters" if key in ("input_schema", "inputSchema") else key: value
        for key, value in _object(tool["function"], "a tool's function").items()
        if value is not None
    }
    name = function.get("name")
    if not name or not isinstance(name, str):
        raise ValueError("a tool has no name")
    try:
        if not isinstance(function.get("description", ""), str):
            raise ValueError("its description is not text")
        if "parameters" in function:
            function["parameters"] = plain_schema(_parameters(function["parameters"]))
    except ValueError as error:
        raise ValueError(f"the tool {name!r:.80} cannot be read: {error}") from None
    return {key: value for key, value in tool.items() if value is not None} | {"function": function}


def plain_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """`schema` without references, `allOf`, Arrow's nulls, or draft 3's `"required": true`.

    Where a schema contains itself, the inner one keeps only its type.
    """
    try:
        return _Reader().read(schema, (schema,), (id(schema),))
    except RecursionError:
        raise ValueError("its schema is nested too deeply") from None


def types_of(schema: Any) -> set[str]:
    """The JSON types that a plain schema names. None at all means that any value fits."""
    if not isinstance(schema, Mapping):
        return set()
    if "const" in schema or schema.get("enum"):
        return {type_name(value) for value in schema.get("enum") or [schema["const"]]}
    kinds = schema.get("type") or []
    kinds = {kinds} if isinstance(kinds, str) else set(kinds)
    options = [types_of(option) for option in schema.get("anyOf") or schema.get("oneOf") or ()]
    if not kinds and all(options):
        kinds = kinds.union(*options)
    return kinds | {"null"} if kinds and schema.get("nullable") else kinds


def type_name(value: Any) -> str:
    """JSON Schema's name for the type of a value."""
    return _TYPES.get(type(value), "")


def _object(value: Any, subject: str) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"{subject} is text that is not valid JSON") from None
    if not isinstance(value, dict):
        raise ValueError(f"{subject} must be an object")
    return value


def _parameters(value: Any) -> dict[str, Any]:
    """The schema of a function's arguments. Some data sets give only its properties, or a list of them."""
    if isinstance(value, list) and all(
        isinstance(one, dict) and isinstance(one.get("name"), str) for one in value
    ):
        value = (
            {
                "type": "object",
                "properties": {one["name"]: {k: one[k] for k in one if k != "name"} for one in value},
            }
            if value
            else {}
        )
    schema = _object(value or {}, '"parameters"')
    given = {key: field for key, field in schema.items() if field is not None}
    is_schema = given.keys() & {"properties", "additionalProperties", "patternProperties", *_DEFINITIONS}
    if given and not is_schema and all(isinstance(field, dict) for field in given.values()):
        return {"type": "object", "properties": given}
    return schema


class _Reader:
    def __init__(self) -> None:
        self._count = 0

    def read(self, schema: Any, scopes: tuple[Any, ...], inside: tuple[int, ...]) -> Any:
        """`scopes` are where a reference may start, and `inside` the targets that are being expanded."""
        if not isinstance(schema, dict):
            return [self.read(one, scopes, inside) for one in schema] if isinstance(schema, list) else schema
        self._count += 1
        if self._count > MAX_SCHEMAS:
            raise ValueError(f"its schema has more than {MAX_SCHEMAS:,} parts")
        if "$defs" in schema or "definitions" in schema:
            scopes = (*scopes, schema)  # A pydantic model's schema is often pasted in as one property.
        plain = {}
        for key, value in schema.items():
            if key in _DEFINITIONS or (value is None and key not in ("default", "const")):
                continue
            if key == "required" and value in _SWITCHES:  # It speaks of the parent, which lists it.
                continue
            if key == "type" and isinstance(value, str) and value.isupper():  # As Gemini writes it.
                value = value.lower()
            if key in _NAMED and value == []:  # As PHP and Lua write an empty object.
                value = {}
            if key in _SHAPES and not _fits(key, value):
                raise ValueError(f'"{key}" cannot be {value!r:.60}')
            if key in _NAMED:
                value = {k: self.read(one, scopes, inside) for k, one in value.items() if one is not None}
            elif key in _NESTED:
                value = self.read(value, scopes, inside)
            elif key == "discriminator" and isinstance(value, dict):  # Its mapping names the definitions.
                value = {name: one for name, one in value.items() if name != "mapping"}
            plain[key] = value
        fields = schema["properties"].items() if plain.get("properties") else ()
        if names := [name for name, one in fields if isinstance(one, dict) and one.get("required") in _ON]:
            plain = _both(plain, {"required": names})
        parts = plain.pop("allOf", [])
        if "$ref" in plain:
            parts.insert(0, self._follow(plain.pop("$ref"), scopes, inside))
        if parts:
            merged: dict[str, Any] = {}
            for part in [*parts, plain]:
                merged = _both(merged, part if isinstance(part, dict) else {})
            plain = merged
        return _without_padding(plain)

    def _follow(self, reference: str, scopes: tuple[Any, ...], inside: tuple[int, ...]) -> Any:
        start, *path = urllib.parse.unquote(reference).split("/")
        for target in scopes if start == "#" else ():
            try:
                for step in path:
                    step = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(step) if isinstance(target, list) else step]
            except (LookupError, TypeError, ValueError):
                continue
            if isinstance(target, dict) and id(target) in inside:
                return self.read({"type": target.get("type")}, scopes, inside)
            if isinstance(target, dict | bool):
                return self.read(target, scopes, (*inside, id(target)))
        raise ValueError(f"the reference {reference!r:.80} names nothing in its schema")


def _fits(key: str, value: Any) -> bool:
    if key in ("type", "required") and isinstance(value, list):
        return all(isinstance(name, str) for name in value)
    return isinstance(value, _SHAPES[key])


def _without_padding(schema: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each field the keys of all the others, as nulls. A null that the type allows is meant."""
    if schema.get("const", 0) is None and schema.get("type") != "null" and len(schema.keys() - _NOTES) > 1:
        del schema["const"]
    if schema.get("default", 0) is None and "null" not in (types_of(schema) or {"null"}):
        del schema["default"]
    return schema


def _both(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """One schema that asks what both do. The notes of `second` win."""
    both = dict(first)
    for key, value in second.items():
        old = both.get(key, value)
        if value is None:  # It may be Arrow's padding, which must not replace a value.
            both[key] = old
        elif old == value or key in _NOTES:
            both[key] = value
        elif key == "required":
            both[key] = list(dict.fromkeys(old + value))
        elif key == "properties":
            both[key] = old | value
            for name in old.keys() & value.keys():
                if isinstance(old[name], dict) and isinstance(value[name], dict):
                    both[key][name] = _both(old[name], value[name])
        elif key == "enum":
            both[key] = [option for option in old if option in value]
        else:  # Two limits of one kind. Both hold.
            both["allOf"] = [*both.get("allOf", ()), {key: value}]
    return both
