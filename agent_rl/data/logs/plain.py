"""Turns the plain record, which `interface` describes, into an `Episode`."""

from typing import Any

from agent_rl.data.logs.blocks import to_json
from agent_rl.data.logs.interface import Record
from agent_rl.data.logs.pairing import paired
from agent_rl.episode import Episode, Message, Task, Tool, Turn


def to_episode(record: Record, default_id: str) -> Episode:
    """A ValueError says why the record is no episode."""
    if not record["messages"]:
        raise ValueError("the conversation is empty")
    tools = [_tool(tool) for tool in record.get("tools") or ()]
    messages = paired([_message(message, tools) for message in record["messages"]])
    success, completion, reward = record.get("success"), record.get("completion"), record.get("reward")
    completion = float(bool(success) if completion is None else completion)
    return Episode(
        Task(default_id if record.get("id") is None else str(record["id"])),
        messages=messages,
        tools=tools,
        turns=[Turn() for message in messages if message["role"] == "assistant"],
        success=completion >= 1 if success is None else bool(success),
        completion=completion,
        reward=completion if reward is None else float(reward),
    )


def _tool(tool: dict[str, Any]) -> Tool:
    spec = tool["function"] if isinstance(tool.get("function"), dict) else tool
    function = {
        "name": str(spec.get("name") or tool.get("type")),
        "description": spec.get("description") or "",
        "parameters": spec.get("parameters") or spec.get("input_schema") or {"type": "object"},
    }
    return {"type": "function", "function": function}


def _text(value: Any, name: str) -> str:
    if value is not None and not isinstance(value, str):
        raise ValueError(f"{name} must be text, unlike {value!r:.40}")
    return value or ""


def _message(logged: Message, tools: list[Tool]) -> Message:
    role, content = logged["role"], logged.get("content")
    if not isinstance(content, str):
        content = _text(content, "a message's content")
    if role == "assistant":
        return _reply(logged, content, tools)
    if role == "tool":
        return {
            "role": role,
            "tool_call_id": logged.get("tool_call_id"),
            "content": content,
            "name": logged.get("name"),
        }
    if role not in ("user", "system"):
        raise ValueError(f"a message has the role {role!r:.40}; expected system, user, assistant or tool")
    return {"role": role, "content": content}


def _reply(logged: Message, content: str, tools: list[Tool]) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning := logged.get("reasoning_content"):
        message["reasoning_content"] = _text(reasoning, "a reply's reasoning")
    if calls := logged.get("tool_calls"):
        message["tool_calls"] = [_call(call) for call in calls]
    if (weight := logged.get("weight")) == 0:
        message["weight"] = 0
    elif weight is not None and weight != 1:
        raise ValueError(f"a reply has the weight {weight!r:.40}; only 0 and 1 can be honoured")
    return message


def _call(logged: dict[str, Any]) -> dict[str, Any]:
    name, arguments = logged["function"]["name"], logged["function"].get("arguments") or "{}"
    if not isinstance(name, str):
        raise ValueError(f"a call's name must be text, unlike {name!r:.40}")
    function = {"name": name, "arguments": arguments if isinstance(arguments, str) else to_json(arguments)}
    return {"id": logged.get("id"), "type": "function", "function": function}
