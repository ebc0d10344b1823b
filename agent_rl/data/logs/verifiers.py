"""The results of verifiers: a prompt with its completion, or in newer versions a trace of nodes."""

from collections.abc import Iterator
from typing import Any

from agent_rl.data.logs import blocks, chat, contexts, pairs
from agent_rl.data.logs.interface import Record, RecordFormat


def claims(value: dict[str, Any]) -> bool:
    if not ("prompt" in value and "completion" in value and ("reward" in value or "example_id" in value)):
        return False
    steps = value.get("trajectory")
    has_steps = isinstance(steps, list) and all(isinstance(step, dict) and "prompt" in step for step in steps)
    return not chat.has_messages(value | {"trajectory": None} if has_steps else value)


def read(row: dict[str, Any]) -> Any:
    if not row["completion"]:
        raise ValueError('"completion" is empty')
    info = row["info"] if isinstance(row.get("info"), dict) else {}
    tools = blocks.first(row, ("tool_defs", "oai_tools", "tools")) or info.get("oai_tools")
    known = {"tools": tools, "id": blocks.first(row, ("example_id", "id")), "output": None, "response": None}
    return pairs.PROMPT_COMPLETION.read(row | known)


def _entry(message: dict[str, Any]) -> dict[str, Any]:
    """A custom tool takes free text."""
    calls = [
        call | {"arguments": {"input": call["arguments"]}} if call.get("type") == "custom" else call
        for call in message.get("tool_calls") or ()
    ]
    return message | {"tool_calls": calls}


def _claims_trace(value: dict[str, Any]) -> bool:
    if "task" not in value or chat.is_whole(value):
        return False
    return isinstance(value.get("traces"), list) or (
        isinstance(value.get("nodes"), list) and "rewards" in value
    )


def _branches(row: dict[str, Any]) -> Iterator[tuple[dict[str, Any], list[int], list[int]]]:
    for trace in row.get("traces") or [row]:
        nodes = trace.get("nodes") or []
        replies = [node["message"]["role"] == "assistant" for node in nodes]
        found = list(contexts.branches([node.get("parent") for node in nodes], replies))
        yield from ((trace, shared, own) for shared, own in found or [([], [])])


def _read_branch(branch: tuple[dict[str, Any], list[int], list[int]]) -> Record:
    trace, shared, own = branch
    if not own:
        raise ValueError("the agent never replied")
    trainable = (trace.get("agent") or {}).get("trainable", True)
    messages, tools = [], None
    for position, index in enumerate([*shared, *own]):
        node = trace["nodes"][index]
        found = chat.messages([_entry(node["message"])])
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
