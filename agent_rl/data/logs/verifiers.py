"""The results of verifiers: a prompt with its completion, as TRL has them too, or a trace of nodes."""

import json
from collections.abc import Iterator
from typing import Any

from agent_rl.data.logs import chat, contexts
from agent_rl.data.logs.interface import Record, RecordFormat
from agent_rl.episode import Message


def claims(value: dict[str, Any]) -> bool:
    if "prompt" not in value or "completion" not in value:
        return False
    steps = value.get("trajectory")
    if isinstance(steps, list) and all(isinstance(step, dict) and "prompt" in step for step in steps):
        value = value | {"trajectory": None}  # Its own record of each request.
    return not chat.has_messages(value) and isinstance(value["completion"], list | str | None)


def _messages(logged: Any, role: str) -> list[Message]:
    if isinstance(logged, str):
        is_json = logged.startswith(('[{"role"', '[{"content"'))
        logged = json.loads(logged) if is_json else [{"role": role, "content": logged}]
    return chat.messages([_entry(entry) for entry in logged])


def _entry(logged: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(calls := logged.get("tool_calls"), list):
        return logged
    return logged | {"tool_calls": [_call(json.loads(c) if isinstance(c, str) else c) for c in calls]}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    if call.get("type") == "custom" and "arguments" in call:
        return call | {"type": "function", "arguments": {"input": call["arguments"]}}
    return call


def read(row: dict[str, Any]) -> Record:
    if not row["completion"]:
        raise ValueError('"completion" is empty')
    completion = _messages(row["completion"], "assistant")
    if row.get("label") is False:  # TRL's mark of a completion to avoid.
        completion = contexts.untaught(completion)
    info = row["info"] if isinstance(row.get("info"), dict) else {}
    tools = row.get("tool_defs") or row.get("oai_tools") or row.get("tools") or info.get("oai_tools")
    return {
        "messages": contexts.untaught(_messages(row["prompt"], "user")) + completion,
        "tools": json.loads(tools) if isinstance(tools, str) else tools,
        **chat.outcome({"id": row.get("example_id")} | row | {"completion": None}),
    }


def _claims_trace(value: dict[str, Any]) -> bool:
    if "task" not in value:
        return False
    return isinstance(value.get("traces"), list) or (
        isinstance(value.get("nodes"), list) and "rewards" in value
    )


def _branches(row: dict[str, Any]) -> Iterator[tuple[dict[str, Any], list[int], list[int]]]:
    for trace in row.get("traces") or [row]:
        if not trace.get("nodes"):
            yield trace, [], []
            continue
        for shared, own in contexts.branches([node.get("parent") for node in trace["nodes"]]):
            if any(trace["nodes"][index].get("sampled") for index in own) or not shared:
                yield trace, shared, own


def _read_branch(branch: tuple[dict[str, Any], list[int], list[int]]) -> Record:
    trace, shared, own = branch
    trainable = (trace.get("agent") or {}).get("trainable", True)
    messages, tools = [], None
    for position, index in enumerate([*shared, *own]):
        node = trace["nodes"][index]
        found = _messages([node["message"]], "user")
        taught = trainable and node.get("sampled") and position >= len(shared)
        messages += found if taught else contexts.untaught(found)
        tools = node.get("tools") or tools
    rewards = [reward for reward in (trace.get("rewards") or {}).values() if reward is not None]
    task = trace.get("task") or {}
    return {
        "messages": messages,
        "tools": tools or trace.get("tools"),
        "id": task.get("key") or (task.get("data") or task).get("idx"),
        "reward": sum(r["score"] * r.get("weight", 1) if isinstance(r, dict) else r for r in rewards),
    }


FORMAT = RecordFormat("verifiers", claims, read)
TRACES = RecordFormat("verifiers", _claims_trace, _read_branch, _branches)
