"""Turns a conversation in OpenAI, Anthropic or ShareGPT form into an `Episode`.

The forms are told apart message by message, since real logs mix them.
"""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agent_rl.data.logs import plain
from agent_rl.data.logs.blocks import text as _text
from agent_rl.data.logs.interface import MAX_EVENTS, Event, EventFormat, Record, RecordFormat
from agent_rl.episode import Episode, Message

MESSAGE_KEYS = ("messages", "conversations", "conversation", "trajectory", "traj")
_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant",
    "function_call": "assistant", "tool_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "tool_response": "tool",
}  # fmt: skip
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value) and not has_messages(value)


def has_messages(value: Mapping[str, Any]) -> bool:
    return any(value.get(key) is not None for key in MESSAGE_KEYS)


def _number(facts: Mapping[str, Any], *keys: str) -> float | None:
    """The first of these values that is a number or a truth value, also if it was saved as text."""
    for key in keys:
        if key in facts:
            text = str(facts[key]).strip().lower()
            try:
                number = float({"true": "1", "false": "0"}.get(text, text))
            except ValueError:
                continue  # Such as a `completion` that holds the model's reply.
            if math.isfinite(number):
                return number
    return None


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of objects. Data sets often store one as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = json.loads(value)
    if not value:
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise ValueError(f'"{name}" must be a list of objects')
    return value


def _role(entry: Mapping[str, Any]) -> str:
    name = entry.get("role") or entry.get("from")
    role = _ROLES.get(name.strip().lower()) if isinstance(name, str) else None
    if role is None:
        raise ValueError(f"a message has the role {name!r:.40}; expected system, user, assistant or tool")
    return role


def _take(content: Any, *types: str) -> tuple[list[dict[str, Any]], Any]:
    """The content blocks of these types, and the rest of the content."""
    if not isinstance(content, list):
        return [], content
    taken, rest = [], []
    for block in content:
        if isinstance(block, dict) and block.get("type") in types:
            taken.append(block)
        else:
            rest.append(block)
    return taken, rest


def _function(spec: Any) -> dict[str, str]:
    """A call's name, and its arguments as text. Whatever has no name is a malformed call."""
    function = spec["function"] if isinstance(spec, dict) and isinstance(spec.get("function"), dict) else spec
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return {"name": "", "arguments": _text(spec)}
    arguments = function.get("arguments") or function.get("input") or function.get("parameters") or "{}"
    return {"name": function["name"], "arguments": _text(arguments)}


def _parse(value: Any) -> Any:
    """The value in JSON text. Anything else stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _reply(entry: Mapping[str, Any], content: Any) -> tuple[Message, list[Any]]:
    """An assistant's message without its calls, and the calls as they were logged."""
    thoughts, content = _take(content, "thinking", "redacted_thinking")
    specs, content = _take(content, "tool_use")
    specs += _objects(entry.get("tool_calls"), "tool_calls")
    if entry.get("function_call"):
        specs.append(entry["function_call"])
    text = _text(content or entry.get("refusal"))
    if not specs and (entry.get("role") or entry.get("from")) in ("function_call", "tool_call"):
        parsed = _parse(text)
        specs, text = parsed if isinstance(parsed, list) else [parsed], ""
    elif not specs and "<tool_call>" in text:
        parts = _TAGGED_CALL.split(text)
        specs, text = [_parse(call.strip()) for call in parts[1::2]], "".join(parts[::2]).strip()
    message = {"role": "assistant", "content": text}
    if thinking := [_text(block["thinking"]) for block in thoughts if block.get("thinking")]:
        message["reasoning_content"] = "\n".join(thinking)
    elif entry.get("reasoning_content"):
        message["reasoning_content"] = _text(entry["reasoning_content"])
    return message, specs


def _split(text: str, calls: int) -> list[str]:
    """ShareGPT answers parallel calls with one observation, which lists their results."""
    results = _parse(text) if calls > 1 else None
    return list(map(_text, results)) if isinstance(results, list) and len(results) == calls else [text]


def messages(entries: Sequence[Mapping[str, Any]]) -> list[Message]:
    """These messages in plain form."""
    found: list[Message] = []
    roles, calls = [_role(entry) for entry in entries], 0
    for entry, role, next_role in zip(entries, roles, [*roles[1:], None], strict=True):
        content = entry["content"] if "content" in entry else entry.get("value")
        if role == "assistant":
            reply, specs = _reply(entry, content)
            ids, calls = [spec.get("id") if isinstance(spec, dict) else None for spec in specs], len(specs)
            reply["tool_calls"] = [
                {"id": i, "function": _function(s)} for i, s in zip(ids, specs, strict=True)
            ]
            found.append(reply | {"weight": entry.get("weight")})
            continue
        if "content" not in entry and "value" not in entry:
            raise ValueError(f'a {role} message has no "content" or "value"')
        results, content = _take(content, "tool_result")
        found += [
            {"role": "tool", "tool_call_id": r.get("tool_use_id"), "content": _text(r.get("content"))}
            for r in results
        ]
        text = _text(content)
        if role == "tool" and not results:
            for part in _split(text, calls) if "from" in entry and next_role != "tool" else [text]:
                found.append({"role": "tool", "tool_call_id": entry.get("tool_call_id"), "content": part})
        elif text or not results:
            found.append({"role": "system" if role == "system" else "user", "content": text})
    return found


def outcome(record: Mapping[str, Any]) -> Record:
    """The id and the outcome of a record, under any of their usual keys."""
    facts = {**record["metadata"], **record} if isinstance(record.get("metadata"), dict) else record
    return {
        "id": next(
            (facts[key] for key in ("task_id", "instance_id", "id") if facts.get(key) is not None), None
        ),
        "success": _number(facts, "success", "resolved"),
        "completion": _number(facts, "completion"),
        "reward": _number(facts, "reward", "score"),
    }


def read(record: Mapping[str, Any]) -> Record:
    key = next((key for key in MESSAGE_KEYS if record.get(key) is not None), "messages")
    entries = _objects(record.get(key), key)
    if not entries:
        raise ValueError(f'"{key}" is empty')
    if record.get("system") and _role(entries[0]) != "system":
        entries = [{"role": "system", "content": record["system"]}, *entries]
    tools = _objects(record.get("tools") or record.get("functions"), "tools")
    return {"messages": messages(entries), "tools": tools, **outcome(record)}


def to_episode(record: Any, default_id: str) -> Episode:
    """The episode in a record, or in a bare list of messages."""
    return plain.to_episode(read({"messages": record} if isinstance(record, list) else record), default_id)


def _read_loose(events: Iterator[Event]) -> Iterator[tuple[int, Record]]:
    taken = list(itertools.islice(events, MAX_EVENTS + 1))
    if len(taken) > MAX_EVENTS:
        raise ValueError(f"one conversation of more than {MAX_EVENTS:,} messages")
    yield taken[0][0], read({"messages": [event for _, event in taken]})


FORMAT = RecordFormat("chat", has_messages, read)
LOOSE_MESSAGES = EventFormat("messages", is_message, _read_loose)
