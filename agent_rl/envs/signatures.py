"""A typed Python function as a tool: its schema, and the checking of an agent's arguments."""

import inspect
import json
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from agent_rl.episode import Tool
from agent_rl.errors import UsageError, unknown
from agent_rl.schemas import plain_schema, types_of


def _untitled(schema: Any) -> Any:
    """Titles repeat the names, and cost tokens. In a value that the schema quotes, a `title` is data."""
    if isinstance(schema, list):
        return [_untitled(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    untitled = {}
    for key, value in schema.items():
        if key == "properties":
            untitled[key] = {name: _untitled(field) for name, field in value.items()}
        elif key != "title":
            untitled[key] = value if key in ("default", "const", "enum", "examples") else _untitled(value)
    return untitled


def _is_text(schema: dict[str, Any]) -> bool:
    """A string with a format, such as a duration, may take a number as it is."""
    has_format = any("format" in option for option in schema.get("anyOf", [schema]))
    return types_of(schema) - {"null"} == {"string"} and not has_format


class Signature:
    """What an agent may pass to `function`. A parameter named `state` is not the agent's to give."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", "")
        if not callable(function) or not self.name.isidentifier():
            raise UsageError(
                f"The tool {function!r} must be a named function, written with def or async def."
            )
        parameters = dict(inspect.signature(function).parameters)
        self.takes_state = parameters.pop("state", None) is not None
        try:
            hints = typing.get_type_hints(function, include_extras=True)
        except NameError as error:
            raise UsageError(f"Cannot read the type hints of the tool {self.name}: {error}.") from error
        doc = docstring_parser.parse(inspect.getdoc(function) or "")
        notes = {item.arg_name: {"description": item.description} for item in doc.params if item.description}
        self._parameters = parameters
        self._hints: dict[str, Any] = {name: hints.get(name) for name in parameters}
        self._properties = {
            name: self._property(given) | notes.get(name, {}) for name, given in parameters.items()
        }
        self._required = [name for name in parameters if self._field(name).is_required()]
        self.schema: Tool = {
            "type": "function",
            "function": {
                "name": self.name,
                "description": (doc.description or "").strip(),
                "parameters": {"type": "object", "properties": self._properties, "required": self._required},
            },
        }

    def convert(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments in their declared types. A `ValueError` tells the agent each thing to mend."""
        values, problems = {}, [f"{name} is missing." for name in self._required if name not in arguments]
        for name, value in arguments.items():
            if name not in self._hints:
                problems.append(str(unknown("argument", name, self._hints)))
                continue
            if type(value) in (int, float) and _is_text(self._properties[name]):
                value = str(value)  # Models drop the quotes around ids.
            try:
                values[name] = self._adapter(name).validate_json(
                    json.dumps(value, default=to_jsonable_python)
                )
            except pydantic.ValidationError as error:
                first = error.errors()[0]
                problems.append(f"{'.'.join(map(str, (name, *first['loc'])))}: {first['msg']}.")
        if problems:
            raise ValueError(" ".join(problems))
        for name, given in self._parameters.items():
            # Python itself would pass the `Field`, or have no default at all.
            if name not in values and (given.default is given.empty or isinstance(given.default, FieldInfo)):
                values[name] = self._field(name).get_default(call_default_factory=True)
        return values

    def _property(self, parameter: inspect.Parameter) -> dict[str, Any]:
        subject = f"The parameter {parameter.name!r} of the tool {self.name}"
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UsageError(f"{subject} must be an ordinary, named one.")
        if self._hints[parameter.name] is None:
            raise UsageError(f"{subject} needs a type hint, such as str.")
        try:
            schema = _untitled(plain_schema(self._adapter(parameter.name).json_schema(), self.name))
        except (pydantic.PydanticUserError, ValueError) as error:
            raise UsageError(
                f"{subject} has a type that an agent cannot write. Use str, int, float, bool, Literal or "
                "Enum, or lists, dicts, dataclasses and pydantic models of them."
            ) from error
        notes = [self._field(parameter.name).description, *self._field(parameter.name).metadata]
        note = next((note for note in notes if isinstance(note, str)), None)
        return schema | {"description": note} if note else schema

    def _field(self, name: str) -> FieldInfo:
        """What pydantic makes of a parameter. A `Field` may be in its hint, or stand as its default."""
        default, hint = self._parameters[name].default, self._hints[name]
        if default is inspect.Parameter.empty:
            return FieldInfo.from_annotation(hint)
        return FieldInfo.from_annotated_attribute(hint, default)

    def _adapter(self, name: str) -> pydantic.TypeAdapter:
        default, hint = self._parameters[name].default, self._hints[name]
        limits = default.metadata if isinstance(default, FieldInfo) else []
        limited: Any = Annotated[hint, *limits] if limits else hint
        return pydantic.TypeAdapter(limited)
