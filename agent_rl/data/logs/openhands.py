"""OpenHands: a list of events, or a row of its evaluation output. `openhands_sdk` has the newer events."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from agent_rl.data.logs import blocks, chat, contexts, openhands_sdk
from agent_rl.data.logs.interface import Event, EventFormat, Record, RecordFormat
from agent_rl.data.logs.openhands_sdk import View, shell_output
from agent_rl.episode import Message

_UNSEEN = (
    "null", "initialize", "start", "change_agent_state", "agent_state_changed",
    "recall", "condensation_request", "loop_detection", "loop_recovery",
)  # fmt: skip
_SETTINGS = ("thought", "confirmation_state", "is_confirmed", "security_risk", "hidden", "blocking")
"""Among an action's arguments, but not part of what was asked."""


def is_event(value: Any) -> bool:
    if not isinstance(value, dict) or "role" in value:
        return False
    is_classic = ("action" in value and "args" in value) or ("observation" in value and "extras" in value)
    return (is_classic and ("source" in value or "message" in value)) or openhands_sdk.is_event(value)


def _action(event: dict[str, Any], view: View) -> Iterator[Message]:
    kind, args, metadata = event["action"], event["args"], event.get("tool_call_metadata") or {}
    if event["source"] not in ("agent", "user", "environment"):
        raise ValueError(f"an action has the source {event['source']!r:.40}; expected agent or user")
    if kind == "system":
        view.tools = args.get("tools")
        yield {"role": "system", "content": args["content"]}
    elif metadata.get("model_response"):  # Each action of a reply carries the whole reply.
        reply = metadata["model_response"]["choices"][0]["message"]
        calls = [call.get("id") for call in reply["tool_calls"]]
        if calls.index(metadata["tool_call_id"]) == 0:
            yield from chat.messages([reply])
    elif kind == "message":
        text = "\n".join([args["content"], *["[image]" for _ in args.get("image_urls") or ()]])
        yield {"role": "assistant" if event["source"] == "agent" else "user", "content": text}
    elif event["source"] == "agent":
        arguments = {key: value for key, value in args.items() if key not in _SETTINGS}
        call = {
            "id": metadata.get("tool_call_id", event.get("id")),
            "function": {"name": kind, "arguments": arguments},
        }
        yield {"role": "assistant", "content": args.get("thought"), "tool_calls": [call]}
    elif kind == "run":
        yield {"role": "user", "content": f"User executed the command:\n{args['command']}"}
    else:
        yield {"role": "user", "content": f"User ran the action {kind}:\n{blocks.to_json(args)}"}


def _observation(event: dict[str, Any], agents_actions: set[Any]) -> Message:
    extras, metadata = event.get("extras") or {}, event.get("tool_call_metadata")
    text = (extras.get("outputs") or {}).get("content") or event["content"]
    if event["observation"] == "run":
        text = shell_output(text, extras.get("metadata") or {})
    if metadata:
        return {"role": "tool", "tool_call_id": metadata["tool_call_id"], "content": text}
    cause = event.get("cause")
    return {"role": "tool" if cause in agents_actions else "user", "tool_call_id": cause, "content": text}


def _forgotten(args: dict[str, Any], view: View) -> set[Any]:
    if args.get("forgotten_event_ids") is not None:
        return set(args["forgotten_event_ids"])
    start, end = args["forgotten_events_start_id"], args["forgotten_events_end_id"]
    return {key for key, _ in view.events if key is not None and start <= key <= end}


def _classic(events: list[dict[str, Any]]) -> Iterator[Record]:
    if all(isinstance(event.get("id"), int) for event in events):  # By name, 10.json comes before 2.json.
        if len({event["id"] for event in events}) < len(events):
            raise ValueError("event ids repeat, so this is more than one conversation")
        events = sorted(events, key=lambda event: event["id"])
    view, actions = View(), set[Any]()
    for event in events:
        kind = event.get("action") or event["observation"]
        if kind == "condensation":
            args = event["args"]
            yield from view.condense(_forgotten(args, view), args.get("summary"), args.get("summary_offset"))
        elif kind in _UNSEEN:
            view.events.append((event.get("id"), []))
        elif event.get("action"):
            view.events.append((event.get("id"), list(_action(event, view))))
            if event["source"] == "agent":
                actions |= {event.get("id"), None}
        else:
            view.events.append((event.get("id"), [_observation(event, actions)]))
    yield from view.finish()


def _records(events: list[dict[str, Any]]) -> list[Record]:
    records = list((openhands_sdk.records if "kind" in events[0] else _classic)(events))
    if not records:
        raise ValueError("the agent never replied")
    return records


def _read_events(stream: Iterator[Event]) -> Iterator[tuple[int, Record | ValueError]]:
    """A file may hold several conversations, each of which counts its events from the same number."""
    events: list[Event] = []
    for line, event in stream:
        if len(events) > 1 and isinstance(event.get("id"), int) and event["id"] == events[0][1].get("id"):
            yield from _conversation(events)
            events = []
        events.append((line, event))
        contexts.check_length(len(events))
    yield from _conversation(events)


def _conversation(events: list[Event]) -> Iterator[tuple[int, Record | ValueError]]:
    try:
        if len(events) == 1:
            raise ValueError('one event of a conversation; give their folder, which must be called "events"')
        yield from ((events[0][0], record) for record in _records([event for _, event in events]))
    except ValueError as error:
        yield events[0][0], error


def _history(row: dict[str, Any]) -> Iterator[Any]:
    """Early rows hold each action in a pair with its observation."""
    for entry in row["history"]:
        yield from entry if isinstance(entry, list) else [entry]


def _claims_row(row: dict[str, Any]) -> bool:
    if not isinstance(row.get("history"), list) or chat.has_messages(row):
        return False
    return any(map(is_event, itertools.islice(_history(row), 3)))


def _split_row(row: dict[str, Any]) -> Iterable[Record]:
    result = row.get("test_result")
    facts: dict[str, Any] = {}
    for part in (result, isinstance(result, dict) and result.get("report"), row.get("report"), row):
        facts |= part if isinstance(part, dict) else {}
    return [record | chat.outcome(facts) for record in _records(list(_history(row)))]


EVENTS = EventFormat("openhands", is_event, _read_events)
ROWS = RecordFormat("openhands", _claims_row, dict, _split_row)
