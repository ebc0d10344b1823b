"""LangChain's messages, as `dumpd`, `messages_to_dict` or `model_dump` writes them."""

from collections.abc import Iterator
from typing import Any

from agent_rl.data.logs import blocks, chat, contexts
from agent_rl.data.logs.interface import Event, EventFormat, Record, RecordFormat

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool"}
_CALL_BLOCKS = ("tool_use", "tool_call", "invalid_tool_call", "tool_call_chunk", "function_call")


def _unwrapped(logged: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A message's type and its fields."""
    if "lc" in logged:
        kind, fields = logged["id"][-1], logged["kwargs"]
    else:
        kind, fields = logged["type"], logged.get("data", logged)
    return kind.removesuffix("Chunk").removesuffix("Message").lower(), fields


def is_message(value: Any) -> bool:
    if not isinstance(value, dict) or "role" in value:
        return False
    if "lc" in value:
        return isinstance(path := value.get("id"), list) and "messages" in path
    if value.get("type") in ("human", "ai", "HumanMessage", "AIMessage", "AIMessageChunk"):
        return "content" in value or "data" in value
    return "additional_kwargs" in value


def _reply_blocks(content: list[Any], has_calls: bool) -> Iterator[dict[str, Any]]:
    """Without the provider's own copy of what is in `tool_calls`."""
    for block in blocks.listed(content) or ({"type": "text", "text": text} for text in content):
        if block["type"] == "reasoning_content":  # Bedrock's.
            yield {"type": "thinking", "thinking": block["reasoning_content"]}
        elif not (has_calls and block["type"] in _CALL_BLOCKS):
            yield block


def _reply(fields: dict[str, Any]) -> dict[str, Any]:
    extra, content = fields.get("additional_kwargs") or {}, fields.get("content")
    invalid = fields.get("invalid_tool_calls") or []
    calls = [
        *(fields.get("tool_calls") or ()),
        *(call | {"name": call.get("name") or ""} for call in invalid),
    ]
    if isinstance(content, list):
        content = list(_reply_blocks(content, bool(calls)))
    return {
        "role": "assistant",
        "content": content,
        "refusal": extra.get("refusal"),
        "reasoning_content": extra.get("reasoning_content") or extra.get("reasoning"),
        "tool_calls": calls or extra.get("tool_calls"),
        "function_call": None if calls else extra.get("function_call"),
        "weight": 0 if invalid else None,
    }


def _entry(logged: dict[str, Any]) -> dict[str, Any]:
    if "role" in logged:  # A graph's input may be in OpenAI's form.
        return logged
    kind, fields = _unwrapped(logged)
    if kind == "ai":
        return _reply(fields)
    role = fields["role"] if kind == "chat" else _ROLES.get(kind)
    if role is None:
        raise ValueError(f"a LangChain message has the type {kind!r:.40}, which cannot be read")
    entry = {"role": role, "content": fields["content"]}
    if role == "tool":
        entry |= {"tool_call_id": fields.get("tool_call_id"), "name": fields.get("name")}
    return entry


def claims(value: dict[str, Any]) -> bool:
    messages = value.get("messages")
    return isinstance(messages, list) and any(map(is_message, messages[:2] + messages[-2:]))


def read(record: dict[str, Any]) -> Record:
    found = chat.read(record | {"messages": [_entry(entry) for entry in record["messages"]]})
    opening = record["messages"][0]
    fields = opening if "role" in opening else _unwrapped(opening)[1]
    return found | {"padded": fields.get("tool_calls", ()) is None}


def _read_loose(events: Iterator[Event]) -> Iterator[tuple[int, Record]]:
    entries, first = [], 0
    for line, event in events:
        entries.append(_entry(event))
        contexts.check_length(len(entries))
        first = first or line
    yield first, {"messages": chat.messages(entries)}


FORMAT = RecordFormat("langchain", claims, read)
LOOSE_MESSAGES = EventFormat("langchain", is_message, _read_loose)
