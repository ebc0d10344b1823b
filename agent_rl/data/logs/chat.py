"""Conversations as OpenAI, Anthropic, ShareGPT, LLaMA-Factory and ms-swift write them.

The forms are told apart message by message, since real logs mix them.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from agent_rl.data.logs import arrow, blocks, plain
from agent_rl.data.logs.interface import MAX_EVENTS, Event, EventFormat, Record, RecordFormat
from agent_rl.data.logs.roles import messages
from agent_rl.episode import Episode, Message

MESSAGE_KEYS = ("messages", "conversations", "conversation", "trajectory", "traj")
_OF_A_MODEL = re.compile(r"(assistant|model|llm|ai)_?(response|reply|output|message)", re.IGNORECASE)
_SYSTEM_KEYS = ("system", "system_prompt", "systemInstruction", "system_instruction")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value) and not has_messages(value)


def has_messages(value: Mapping[str, Any]) -> bool:
    """Whether one of the usual keys holds a conversation, and not a wrapper of one or of several."""
    for key in MESSAGE_KEYS:
        if (inner := value.get(key)) is None:
            continue
        if isinstance(inner, dict):
            return isinstance(inner.get("role") or inner.get("from"), list)
        one = inner[0] if isinstance(inner, list) and inner else None
        if isinstance(one, dict):
            return "role" in one or "from" in one or not any(map(one.get, MESSAGE_KEYS))
        return not isinstance(one, list)
    return _opens_with_message(value.get("contents"))  # Gemini's key, which may mean much else.


def is_whole(value: Any) -> bool:
    """Whether this is surely a record with a conversation, whatever its other keys suggest."""
    return isinstance(value, dict) and any(_opens_with_message(value.get(key)) for key in MESSAGE_KEYS)


def _opens_with_message(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of objects. Data sets often store it, or each of them, as JSON text."""
    value = blocks.parsed(value)
    if isinstance(value, dict):
        value = arrow.rows(value) if all(isinstance(one, list) for one in value.values()) else [value]
    if isinstance(value, list):
        value = [item if isinstance(item, dict) else blocks.parsed(item) for item in value]
        if all(isinstance(item, dict) for item in value):
            return value
    if value:
        raise ValueError(f'"{name}" must be a list of objects')
    return []


def conversation(record: Mapping[str, Any]) -> list[Message]:
    """The messages of a record as they were logged."""
    keys = [key for key in (*MESSAGE_KEYS, "contents") if record.get(key) is not None] or ["messages"]
    for key in keys:
        if entries := objects(record.get(key), key):
            return entries
    raise ValueError(f'"{keys[0]}" is empty')


def read(record: Mapping[str, Any]) -> Record:
    entries = conversation(record)
    found = messages(entries)
    system = next(filter(None, map(record.get, _SYSTEM_KEYS)), None)
    if isinstance(system, dict):
        system = system.get("parts", system)
    if system and not (found and found[0]["role"] == "system"):
        found.insert(0, {"role": "system", "content": blocks.text(system)})
    if record.get("kto_tag") is False or record.get("label") is False:  # The last reply is a bad example.
        for reply in [message for message in found if message["role"] == "assistant"][-1:]:
            reply["weight"] = 0
    tools = record.get("tools") or record.get("functions")
    if not tools and isinstance(config := record.get("toolConfig"), dict):  # Bedrock's.
        tools = [tool for tool in objects(config.get("tools"), "tools") if not tool.get("cachePoint")]
    if not tools and len(entries[0]) > 2:
        tools = entries[0].get("tools") or entries[0].get("functions")
    return {
        "messages": found,
        "tools": objects(tools, "tools"),
        "padded": arrow.is_padded(entries),
        **outcome(record),
    }


def to_episode(record: Any, default_id: str) -> Episode:
    """The episode in a record, or in a bare list of messages."""
    return plain.to_episode(read({"messages": record} if isinstance(record, list) else record), default_id)


def outcome(record: Mapping[str, Any]) -> Record:
    """The id and the outcome of a record, under any of their usual keys."""
    facts = record
    if isinstance(metadata := blocks.parsed(record.get("metadata")), dict):
        facts = metadata | {key: value for key, value in record.items() if value is not None}
    return {
        "id": blocks.first(facts, ("task_id", "instance_id", "id", "custom_id")),
        "success": _number(facts, "success", "resolved"),
        "completion": _number(facts, "completion"),
        "reward": _number(facts, "reward", "score"),
    }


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


def check_nothing_is_left(record: Mapping[str, Any], found: list[Message]) -> None:
    """Refuses a conversation that lacks its last reply, if the record has one in an unknown place."""
    if found and found[-1]["role"] != "assistant":
        is_unanswered = all(message["role"] != "assistant" for message in found)
        for key, value in record.items():
            is_reply = isinstance(value, dict) and ("choices" in value or value.get("role") == "assistant")
            if found[-1]["role"] == "user" and value and isinstance(value, str | dict):
                is_reply |= bool(_OF_A_MODEL.fullmatch(key)) or (
                    key in ("output", "outputs") and is_unanswered
                )
            if is_reply:
                raise ValueError(f'there is a reply under the unknown key {key!r:.40}; call it "response"')


def _read_whole(record: Mapping[str, Any]) -> Record:
    found = read(record)
    check_nothing_is_left(record, found["messages"])
    return found


def _read_loose(events: Iterator[Event]) -> Iterator[tuple[int, Record]]:
    taken = list(itertools.islice(events, MAX_EVENTS + 1))
    if len(taken) > MAX_EVENTS:
        raise ValueError(f"one conversation of more than {MAX_EVENTS:,} messages")
    yield taken[0][0], read({"messages": [event for _, event in taken]})


FORMAT = RecordFormat("chat", has_messages, _read_whole)
LOOSE_MESSAGES = EventFormat("chat", is_message, _read_loose)
