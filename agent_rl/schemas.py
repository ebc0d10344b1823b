"""Reads a tool's JSON Schema into the plain form that chat templates and the tool listing can show."""

import functools
import json
import logging
import urllib.parse
from collections.abc import Collection, Mapping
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
    if not isinstance(name, str):
        raise ValueError("a tool has no name")
    try:
        if "parameters" in function and (schema := _parameters(function["parameters"])) is not None:
            function["parameters"] = plain_schema(schema, name)
    except ValueError as error:
        raise ValueError(f"the tool {name!r:.80} cannot be read: {error}") from None
    return {key: value for key, value in tool.items() if value is not None} | {"function": function}


def plain_schema(schema: dict[str, Any], tool: str) -> dict[str, Any]:
    """`schema` without references, `allOf`, Arrow's nulls, or draft 3's `"required": true`.

    Where a schema contains itself, the inner one keeps only its type. A reference that cannot be followed,
    and a keyword with a value of the wrong kind, stay as they were written.
    """
    reader = _Reader(tool)
    try:
        plain = reader.read(schema, (schema,), (id(schema),))
    except RecursionError:
        raise ValueError("its schema is nested too deeply") from None
    # A model may still tell which definition such a reference means.
    return plain | {key: schema[key] for key in _DEFINITIONS if reader.unresolved and schema.get(key)}


def parameters_of(function: Mapping[str, Any]) -> dict[str, Any]:
    """A plain function's schema. It is empty if a log gave something else in its place."""
    return function["parameters"] if isinstance(function.get("parameters"), dict) else {}


def properties_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A schema's properties. It has none if the keyword holds anything but an object."""
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def members(schema: Mapping[str, Any], key: str) -> Collection[Any]:
    """What a keyword such as `enum` or `required` lists. A number or a boolean lists nothing."""
    return schema[key] if isinstance(schema.get(key), Collection) else ()


def types_of(schema: Any) -> set[str]:
    """The JSON types that a plain schema names. None at all means that any value fits."""
    if not isinstance(schema, Mapping):
        return set()
    if isinstance(schema.get("enum"), list) and schema["enum"]:
        return set(map(type_name, schema["enum"]))
    if "const" in schema:
        return {type_name(schema["const"])}
    named = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    kinds = {kind for kind in named if isinstance(kind, str) and kind}
    options = [types_of(option) for option in members(schema, "anyOf") or members(schema, "oneOf")]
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


def _parameters(value: Any) -> dict[str, Any] | None:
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
    try:
        schema = _object(value or {}, '"parameters"')
    except ValueError:
        return None
    given = {key: field for key, field in schema.items() if field is not None}
    is_schema = given.keys() & {"properties", "additionalProperties", "patternProperties", *_DEFINITIONS}
    if given and not is_schema and all(isinstance(field, dict) for field in given.values()):
        return {"type": "object", "properties": given}
    return schema


class _Reader:
    def __init__(self, tool: str) -> None:
        self._tool, self._count = tool, 0
        self.unresolved = False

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
            if key in _NAMED and isinstance(value, dict):
                value = {k: self.read(one, scopes, inside) for k, one in value.items() if one is not None}
            elif key in _NESTED:
                value = self.read(value, scopes, inside)
            elif key == "discriminator" and isinstance(value, dict):  # Its mapping names the definitions.
                value = {name: one for name, one in value.items() if name != "mapping"}
            plain[key] = value
        fields = properties_of(schema).items()
        if names := [name for name, one in fields if isinstance(one, dict) and one.get("required") in _ON]:
            plain = _both(plain, {"required": names})
        parts = plain.pop("allOf") if isinstance(plain.get("allOf"), list) else []
        if "$ref" in plain and (target := self._follow(str(plain["$ref"]), scopes, inside)) is not None:
            del plain["$ref"]
            parts.insert(0, target)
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
        self.unresolved = True
        _warn_once(
            f"The reference {reference!r:.200} of the tool {self._tool!r:.80} names nothing in its schema, "
            "so the model is not shown what it stands for. Put the definition under $defs."
        )
        return None


@functools.lru_cache(maxsize=10_000)
def _warn_once(text: str) -> None:
    logging.getLogger(__name__).warning("%s", text)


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
        elif key == "required" and _are_names(old) and _are_names(value):
            both[key] = list(dict.fromkeys(old + value))
        elif key == "properties" and isinstance(old, dict) and isinstance(value, dict):
            both[key] = old | value
            for name in old.keys() & value.keys():
                if isinstance(old[name], dict) and isinstance(value[name], dict):
                    both[key][name] = _both(old[name], value[name])
        elif key == "enum" and isinstance(old, list) and isinstance(value, list):
            both[key] = [option for option in old if option in value]
        else:  # Two limits of one kind. Both hold.
            both["allOf"] = [*members(both, "allOf"), {key: value}]
    return both


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)
