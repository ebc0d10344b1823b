"""Turns the plain record, which `interface` describes, into an `Episode`."""

import functools
import json
from typing import Any

from agent_rl import schemas
from agent_rl.chat.replies import logged_thought, parse_reply
from agent_rl.data.logs import arrow, blocks
from agent_rl.data.logs.blocks import to_json
from agent_rl.data.logs.interface import Record
from agent_rl.data.logs.pairing import paired
from agent_rl.episode import Action, Episode, Message, Task, Tool, ToolCall, Turn

_SCHEMA_KEYS = (
    "parameters",
    "input_schema",
    "inputSchema",
    "parametersJsonSchema",
    "parameters_json_schema",
    "args_schema",
    "arguments",
)
_DECLARATIONS = ("functionDeclarations", "function_declarations")


def to_episode(record: Record, default_id: str) -> Episode:
    """A ValueError says why the record is no episode."""
    if not record["messages"]:
        raise ValueError("the conversation is empty")
    tools = list(_tools(to_json(record["tools"]))) if record.get("tools") else []
    padded = bool(record.get("padded"))
    messages = paired([_message(message, tools, padded) for message in record["messages"]])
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


@functools.lru_cache(maxsize=8)  # Most records of a log have the same tools.
def _tools(text: str) -> tuple[Tool, ...]:
    return tuple(
        _tool(one) for tool in json.loads(text) for one in blocks.first(tool, _DECLARATIONS) or [tool]
    )


def _tool(tool: dict[str, Any]) -> Tool:
    if list(tool.values()) == [{}]:  # Gemini names a built-in tool by its only key.
        tool = {"type": next(iter(tool))}
    spec = blocks.parsed(blocks.first(tool, ("function", "custom", "toolSpec"))) or tool
    parameters = blocks.first(spec, _SCHEMA_KEYS)
    if "toolSpec" in tool and parameters:
        parameters = parameters["json"]
    if parameters is None and tool.get("type") in (None, "function"):
        for key in spec.keys() - {"cache_control", "annotations", "response", "returns"}:
            one = spec[key][0] if spec[key] and isinstance(spec[key], list) else spec[key]
            if one and isinstance(one, dict):
                raise ValueError(f"a tool has no parameters, and the unknown key {key!r:.40}")
    built_in = tool.get("type") != "function" and tool.get("type")
    function = {
        "name": spec.get("name") or built_in,
        "description": spec.get("description") or "",
        "parameters": parameters or {"type": "object"},
    }
    return schemas.plain_tool({"type": "function", "function": function})


def _text(value: Any, name: str) -> str:
    if value is not None and not isinstance(value, str):
        raise ValueError(f"{name} must be text, unlike {value!r:.40}")
    return value or ""


def _message(logged: Message, tools: list[Tool], padded: bool) -> Message:
    role, content = logged["role"], logged.get("content")
    if not isinstance(content, str):
        content = _text(content, "a message's content")
    if role == "assistant":
        return _reply(logged, content, tools, padded)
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


def _reply(logged: Message, content: str, tools: list[Tool], padded: bool) -> Message:
    calls = [_call(call, tools, padded) for call in logged.get("tool_calls") or ()]
    thought = ""
    if calls:
        if "<" in content or "[" in content or "{" in content:  # Thoughts and calls are marked so.
            thought, content = _beside_calls(content, calls, tools)
    elif content:
        action = parse_reply(content, tools)
        thought, content = action.reasoning, action.text
        if action.calls:
            calls = list(map(_parsed_call, action.calls))
    message: Message = {"role": "assistant", "content": content}
    if reasoning := logged.get("reasoning_content"):
        is_copy = thought in _text(reasoning, "a reply's reasoning")
        thought = reasoning if is_copy else f"{reasoning}\n{thought}"
    if thought:
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = calls
    if (weight := logged.get("weight")) == 0:
        message["weight"] = 0
    elif weight is not None and weight != 1:
        raise ValueError(f"a reply has the weight {weight!r:.40}; only 0 and 1 can be honoured")
    return message


def _parsed_call(call: ToolCall) -> dict[str, Any]:
    arguments = call.raw if call.error else to_json(call.arguments)
    return {"id": None, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _beside_calls(content: str, calls: list[dict[str, Any]], tools: list[Tool]) -> tuple[str, str]:
    """The thought and the text of a reply whose calls are logged apart. Its text may spell them again."""
    if any(call["function"]["name"] in content for call in calls):
        action = parse_reply(content, tools)
        if action.calls and action.calls == Action.from_message({"tool_calls": calls}).calls:
            return action.reasoning, action.text
    return logged_thought(content, tools)


def _call(logged: dict[str, Any], tools: list[Tool], padded: bool) -> dict[str, Any]:
    name, arguments = logged["function"]["name"], logged["function"].get("arguments") or "{}"
    if not isinstance(name, str):
        raise ValueError(f"a call's name must be text, unlike {name!r:.40}")
    if not isinstance(arguments, str):
        text = to_json(arguments)
        if padded or "null" in text:
            schema = next((t["function"]["parameters"] for t in tools if t["function"]["name"] == name), None)
            text = to_json(arrow.arguments(arguments, schema, padded))
        arguments = text
    if not name and isinstance(blocks.parsed(arguments), dict):
        raise ValueError(f"a call has no name: {arguments!r:.80}")
    return {"id": logged.get("id"), "type": "function", "function": {"name": name, "arguments": arguments}}
