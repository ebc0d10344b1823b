"""A typed Python function as a tool: its schema, and the checking of an agent's arguments."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

import docstring_parser
import pydantic

from agent_rl.episode import Tool
from agent_rl.errors import UsageError, unknown


def _inline(schema: Any, definitions: Mapping[str, Any]) -> Any:
    """A schema without references, which chat templates cannot follow, or titles, which cost tokens."""
    if isinstance(schema, list):
        return [_inline(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(schema.get("$ref"), str):
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    return {
        key: _inline(value, definitions)
        for key, value in schema.items()
        if key != "$defs" and not (key in ("$ref", "title") and isinstance(value, str))
    }


class Signature:
    """What an agent may pass to `function`. A parameter named `state` is not the agent's to give."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", "")
        if not callable(function) or not self.name.isidentifier() or inspect.iscoroutinefunction(function):
            raise UsageError(f"The tool {function!r} must be a named function, written with a plain def.")
        parameters = dict(inspect.signature(function).parameters)
        self.takes_state = parameters.pop("state", None) is not None
        try:
            self._hints = typing.get_type_hints(function, include_extras=True)
        except NameError as error:
            raise UsageError(f"Cannot read the type hints of the tool {self.name}: {error}.") from error
        self._hints = {name: self._hints.get(name) for name in parameters}
        self._required = [name for name, given in parameters.items() if given.default is given.empty]
        doc = docstring_parser.parse(inspect.getdoc(function) or "")
        notes = {item.arg_name: {"description": item.description} for item in doc.params if item.description}
        properties = {name: self._property(given) | notes.get(name, {}) for name, given in parameters.items()}
        self.schema: Tool = {
            "type": "function",
            "function": {
                "name": self.name,
                "description": (doc.description or "").strip(),
                "parameters": {"type": "object", "properties": properties, "required": self._required},
            },
        }

    def _property(self, parameter: inspect.Parameter) -> dict[str, Any]:
        subject = f"The parameter {parameter.name!r} of the tool {self.name}"
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UsageError(f"{subject} must be an ordinary, named one.")
        if self._hints[parameter.name] is None:
            raise UsageError(f"{subject} needs a type hint, such as str.")
        try:
            schema = pydantic.TypeAdapter(self._hints[parameter.name]).json_schema()
            return _inline(schema, schema.get("$defs", {}))
        except (pydantic.PydanticUserError, RecursionError) as error:
            raise UsageError(
                f"{subject} has a type that an agent cannot write. Use str, int, float, bool, Literal or "
                "Enum, or lists, dicts and dataclasses of them that do not contain themselves."
            ) from error

    def convert(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments in their declared types. A `ValueError` tells the agent each thing to mend."""
        values, problems = {}, [f"{name} is missing." for name in self._required if name not in arguments]
        for name, value in arguments.items():
            if name not in self._hints:
                problems.append(str(unknown("argument", name, self._hints)))
                continue
            if self._hints[name] in (str, str | None) and type(value) in (int, float):
                value = str(value)  # Models drop the quotes around ids.
            try:
                values[name] = pydantic.TypeAdapter(self._hints[name]).validate_python(value)
            except pydantic.ValidationError as error:
                first = error.errors()[0]
                problems.append(f"{'.'.join(map(str, (name, *first['loc'])))}: {first['msg']}.")
        if problems:
            raise ValueError(" ".join(problems))
        return values
