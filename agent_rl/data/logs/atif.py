"""Harbor's Agent Trajectory Interchange Format."""

import re
from collections.abc import Iterator
from typing import Any

from agent_rl.data.logs import blocks, chat, contexts, replies
from agent_rl.data.logs.interface import Record, RecordFormat
from agent_rl.episode import Message


def claims(value: dict[str, Any]) -> bool:
    if "steps" not in value:
        return False
    if value.get("schema_version") is not None:
        return str(value["schema_version"]).startswith("ATIF")
    step = value["steps"][0] if isinstance(value["steps"], list) and value["steps"] else None
    return isinstance(step, dict) and step.keys() >= {"source", "message"} and not chat.has_messages(value)


def _boundary(step: dict[str, Any]) -> Any:
    return ((step.get("extra") or {}).get("context_management") or {}).get("boundary")


def split(trajectory: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A trajectory for each context of the agent, and then those of its subagents."""
    if not re.match(r"ATIF-v1\b", version := trajectory.get("schema_version") or "ATIF-v1"):
        raise ValueError(f"only version 1 of ATIF can be read, not {version!r:.40}")
    parts: list[list[dict[str, Any]]] = [[]]
    for step in trajectory["steps"]:
        if _boundary(step) == "replace":
            parts.append([])
        parts[-1].append(step)
    replied = [steps for steps in parts if any(step.get("source") == "agent" for step in steps)]
    yield from (trajectory | {"steps": steps} for steps in replied or parts[:1])
    for subagent in trajectory.get("subagent_trajectories") or ():
        yield from split(subagent)


def _step(step: dict[str, Any]) -> Iterator[Message]:
    source, text = step["source"], blocks.text(step.get("message"))
    calls = step.get("tool_calls") or ()
    if source == "agent":
        is_context = step.get("is_copied_context") or step.get("llm_call_count") == 0
        yield {
            "role": "assistant",
            "content": text,
            "reasoning_content": step.get("reasoning_content"),
            "tool_calls": replies.calls(list(calls)),
            "weight": 0 if is_context else None,
        }
    elif source not in ("system", "user"):
        raise ValueError(f"a step has the source {source!r:.40}; expected system, user or agent")
    elif text and not _boundary(step):  # The message of a boundary is a note for the reader.
        yield {"role": source, "content": text}
    results = (step.get("observation") or {}).get("results") or ()
    for result in results:
        call_id, content = result.get("source_call_id"), blocks.result_text(result.get("content"))
        if call_id or len(calls) == len(results):  # Terminus answers several calls with one screen.
            yield {"role": "tool", "tool_call_id": call_id, "content": content}
        elif content:
            yield {"role": "user", "content": content}


def read(trajectory: dict[str, Any]) -> Record:
    return {
        "messages": contexts.prompted([message for step in trajectory["steps"] for message in _step(step)]),
        "tools": (trajectory.get("agent") or {}).get("tool_definitions"),
        **chat.outcome((trajectory.get("extra") or {}) | trajectory),
    }


FORMAT = RecordFormat("atif", claims, read, split)
