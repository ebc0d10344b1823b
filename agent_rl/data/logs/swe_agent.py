"""The `.traj` files of SWE-agent, and the `.traj.json` files of mini-swe-agent."""

import json
from collections.abc import Iterator
from typing import Any

from agent_rl.data.logs import chat, contexts, responses
from agent_rl.data.logs.interface import Record, RecordFormat


def claims(value: dict[str, Any]) -> bool:
    steps = value.get("trajectory")
    if not isinstance(steps, list) or chat.is_whole(value):
        return False
    if not steps:
        return "history" in value
    return isinstance(steps[0], dict) and steps[0].keys() >= {"action", "observation"}


def split(run: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each attempt, and in it each agent, since an agent sees only its own part of the history."""
    for attempt in run.get("attempts") or [run]:
        history = attempt.get("history") or list(_history(attempt["trajectory"]))
        agents = dict.fromkeys(entry.get("agent") for entry in history if not entry.get("is_demo"))
        if None in agents or len(agents) < 2:
            yield attempt | {"history": history}
        else:
            yield from (attempt | {"history": [e for e in history if e.get("agent") == a]} for a in agents)


def _history(steps: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """What is left of a run whose history was removed to save space."""
    for step in steps:
        text = step.get("response") or step.get("thought") or ""
        yield {"role": "assistant", "content": _with_action(text, step.get("thought"), step["action"])}
        yield {"role": "user", "content": step["observation"]}


def _with_action(text: str, thought: Any, action: Any) -> str:
    """A reply that was logged as its thought alone gets its command, in a block as the agent writes it."""
    if not isinstance(action, str) or not (action := action.strip()) or text.strip() == action:
        return text
    is_missing = action not in text if thought is None else text.strip() == thought.strip()
    return (
        f"{text}\n```\n{action}\n```".lstrip() if is_missing and not text.rstrip().endswith("```") else text
    )


def _entry(logged: dict[str, Any]) -> dict[str, Any]:
    entry = dict(logged)
    if len(ids := entry.get("tool_call_ids") or ()) > 1:
        raise ValueError(f"one observation answers {len(ids)} calls")
    action = entry.pop("action", None)
    gave_up = isinstance(action, str) and (not action or action.startswith("exit_"))  # Not the model's words.
    if entry["role"] == "assistant" and (entry.get("is_demo") or (gave_up and not entry.get("tool_calls"))):
        entry["weight"] = 0
    thought = entry.pop("thought", None)  # A part of the content, and no reasoning.
    if (
        thought is not None
        and isinstance(entry.get("content"), str)
        and not (gave_up or entry.get("tool_calls"))
    ):
        entry["content"] = _with_action(entry["content"], thought, action)
    return entry


def read(run: dict[str, Any]) -> Record:
    config = run.get("replay_config") or {}
    config = json.loads(config) if isinstance(config, str) else config
    facts = {"id": (config.get("problem_statement") or {}).get("id")} | (run.get("info") or {}) | run
    messages = chat.messages([_entry(entry) for entry in run["history"]])
    return {"messages": contexts.prompted(messages), "tools": run.get("tools"), **chat.outcome(facts)}


def _mini_entry(logged: dict[str, Any]) -> dict[str, Any]:
    """Version 1 keeps a reply's reasoning only in its copy of the API's response."""
    response = (logged.get("extra") or {}).get("response")
    if logged.get("role") == "assistant" and isinstance(response, dict) and response.get("choices"):
        return {"reasoning_content": response["choices"][0]["message"].get("reasoning_content")} | logged
    return logged


def read_mini(run: dict[str, Any]) -> Record:
    entries = [_mini_entry(entry) for entry in run["messages"] if entry.get("role") != "exit"]
    has_items = any("role" not in entry for entry in entries)
    messages = responses.messages(entries) if has_items else chat.messages(entries)
    return {"messages": messages, "tools": run.get("tools"), **chat.outcome((run.get("info") or {}) | run)}


def _claims_mini(value: dict[str, Any]) -> bool:
    return "trajectory_format" in value and str(value["trajectory_format"]).startswith("mini-swe-agent")


FORMAT = RecordFormat("swe-agent", claims, read, split)
MINI = RecordFormat("mini-swe-agent", _claims_mini, read_mini)
