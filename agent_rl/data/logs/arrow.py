"""Undoes what Arrow does to a row: it gives each object the keys of all the others, with nulls."""

from typing import Any

from agent_rl import schemas
from agent_rl.episode import Message


def is_padded(messages: list[Message]) -> bool:
    """Whether the first message has nulls in the places of what only later ones hold."""
    opening = messages[0]
    content = opening.get("content")
    block = content[0] if isinstance(content, list) and content else None
    if isinstance(block, dict) and any(block.get(key, "") is None for key in ("input", "args", "arguments")):
        return True
    return None in opening.values() and all(message.keys() == opening.keys() for message in messages)


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def arguments(value: Any, schema: Any, padded: bool) -> Any:
    """A call's arguments without the nulls that were not meant.

    In a padded row those are all that the schema does not require and allow. In any other row they are only
    those that the schema does not list.
    """
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [arguments(item, schema.get("items"), padded) for item in value]
    if padded and isinstance(value, float) and value.is_integer():  # The key holds fractions in other calls.
        return int(value) if schemas.types_of(schema) - {"null"} == {"integer"} else value
    if not isinstance(value, dict):
        return value
    fields = schemas.properties_of(schema)

    def is_meant(key: str) -> bool:
        if padded:
            allowed = schemas.types_of(fields.get(key)) or {"null"}
            return key in schemas.members(schema, "required") and "null" in allowed
        return not fields or key in fields or bool(schema.get("additionalProperties"))

    return {
        key: inner if isinstance(inner, str) else arguments(inner, fields.get(key), padded)
        for key, inner in value.items()
        if inner is not None or is_meant(key)
    }


def rows(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """A list of objects that was stored column by column, as data sets do with a sequence of features."""
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
