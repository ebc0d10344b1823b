"""Inspect's logs in their JSON form, and single samples from them."""

import math
from collections.abc import Iterator
from typing import Any

from agent_rl.data.logs import arrow, chat
from agent_rl.data.logs.interface import Record, RecordFormat

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0, "yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_ATTACHMENT = "attachment://"


def claims(value: dict[str, Any]) -> bool:
    if "eval" in value:
        is_log = "samples" in value or "status" in value
        return isinstance(value["eval"], dict) and is_log and not chat.has_messages(value)
    return "epoch" in value and "target" in value and isinstance(value.get("messages"), list)


def split(log: dict[str, Any]) -> list[dict[str, Any]]:
    if "eval" in log and not log.get("samples"):
        raise ValueError("an Inspect log without samples")
    return log["samples"] if "eval" in log else [log]


def _resolved(value: Any, attachments: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _resolved(inner, attachments) for key, inner in value.items()}
    if isinstance(value, list):
        return [_resolved(inner, attachments) for inner in value]
    if isinstance(value, str) and value.startswith(_ATTACHMENT):
        if value.removeprefix(_ATTACHMENT) not in attachments:
            raise ValueError(f"the sample lacks {value!r:.60}")
        return attachments[value.removeprefix(_ATTACHMENT)]
    return value


def _blocks(content: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for block in content:
        if block.get("type") == "reasoning":
            thought = None if block.get("redacted") else block["reasoning"]
            yield {"type": "thinking", "thinking": thought or block.get("summary") or ""}
        elif "tool_type" in block:
            raise ValueError(f"the provider ran the tool {block['name']!r:.40} in the middle of a reply")
        else:
            yield block


def _entry(logged: dict[str, Any]) -> dict[str, Any]:
    entry = {key: value for key, value in logged.items() if key not in ("function", "error")}
    if isinstance(logged.get("content"), list):
        entry["content"] = list(_blocks(logged["content"]))
    if logged.get("role") == "assistant":
        calls = logged.get("tool_calls") or ()
        if logged.get("source") == "input" or any(call.get("parse_error") for call in calls):
            entry["weight"] = 0
    elif logged.get("role") == "user":  # An image that was moved out of results names their calls.
        entry.pop("tool_call_id", None)
    elif logged.get("error"):
        entry["content"] = f"Error: {logged['error']['message']}"
    return entry


def _score(scores: dict[str, Any]) -> float | None:
    """The first score that is a grade or a number."""
    for score in scores.values():
        text = str(score["value"])
        try:
            number = float(_GRADES.get(text, _GRADES.get(text.lower(), text)))
        except ValueError:
            continue
        if math.isfinite(number):
            return number
    return None


def read(sample: dict[str, Any]) -> Record:
    attachments = sample.get("attachments") or {}
    calls = (event for event in sample.get("events") or () if event.get("event") == "model")
    tools = next((event["tools"] for event in calls if event.get("tools")), sample.get("tools"))
    known = {
        "messages": [_entry(entry) for entry in _resolved(sample["messages"], attachments)],
        "tools": _resolved(tools, attachments),
        "metadata": None,  # It comes from the data set, not from the run.
    }
    record = chat.read(sample | known) | {"padded": arrow.is_padded(sample["messages"])}
    if (score := _score(sample.get("scores") or {})) is not None:
        record |= {"reward": score, "completion": score if 0 <= score <= 1 else None}
    return record


FORMAT = RecordFormat("inspect", claims, read, split)
