"""The events of OpenHands' agent SDK, and the view of them that a condenser leaves to the model."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from agent_rl.data.logs import blocks, contexts, replies
from agent_rl.data.logs.interface import Record
from agent_rl.episode import Message

_UNSEEN = (
    "ConversationStateUpdateEvent", "ConversationErrorEvent", "CondensationRequest", "PauseEvent",
    "InterruptEvent", "HookExecutionEvent", "LLMCompletionLogEvent", "SecurityAnalysisEvent",
    "StreamingDeltaEvent", "TokenEvent",
)  # fmt: skip
_ROOT = "__root__"


@dataclasses.dataclass
class View:
    """The id and the messages of each event that is in the model's context."""

    events: list[tuple[Any, list[Message]]] = dataclasses.field(default_factory=list)
    tools: Any = None
    kept: int = 0
    """How many of the events come from an earlier context."""

    def finish(self) -> Iterator[Record]:
        old, new = (
            [message for _, messages in part for message in messages]
            for part in (self.events[: self.kept], self.events[self.kept :])
        )
        if any(message["role"] == "assistant" for message in new):
            yield {"messages": contexts.prompted(contexts.untaught(old) + new), "tools": self.tools}

    def condense(self, forgotten: set[Any], summary: str | None, offset: int | None) -> Iterator[Record]:
        """Ends this context, and starts the next."""
        yield from self.finish()
        self.events = [event for event in self.events if event[0] not in forgotten]
        if summary is not None and offset is not None:
            self.events = [event for event in self.events if event[0] is not None]  # The last summary.
            self.events.insert(offset, (None, [{"role": "user", "content": summary}]))
        self.kept = len(self.events)


def shell_output(text: str, metadata: dict[str, Any]) -> str:
    """A command's output as OpenHands shows it to the model."""
    lines = [f"{metadata.get('prefix') or ''}{text}{metadata.get('suffix') or ''}"]
    for key, label in (
        ("working_dir", "Current working directory"),
        ("py_interpreter_path", "Python interpreter"),
    ):
        if metadata.get(key):
            lines.append(f"[{label}: {metadata[key]}]")
    if metadata.get("exit_code") not in (None, -1):
        lines.append(f"[Command finished with exit code {metadata['exit_code']}]")
    return "\n".join(lines)


def is_event(value: dict[str, Any]) -> bool:
    return "source" in value and str(value.get("kind")).endswith(("Event", "Condensation", "Observation"))


def _text(*parts: Any) -> str:
    """Content blocks, of which those for text may have been saved without their type."""
    return blocks.text([{"type": "text"} | block for part in parts for block in part or ()])


def _reply(fields: dict[str, Any], text: str, calls: list[dict[str, Any]]) -> Message:
    thought = blocks.thought(fields.get("reasoning_content") or fields.get("thinking_blocks"))
    thought = thought or blocks.thought(fields.get("responses_reasoning_item"))
    return {
        "role": "assistant",
        "content": text,
        "reasoning_content": thought,
        "tool_calls": replies.calls(calls),
    }


def _result(event: dict[str, Any]) -> str:
    if event["kind"] == "AgentErrorEvent":
        return event["error"]
    if event["kind"] == "UserRejectObservation":
        return f"Action rejected: {event['rejection_reason']}"
    observation = event["observation"]
    content = observation["content"] if "content" in observation else observation.get("output")
    if content is None:
        raise ValueError(f"an observation of the kind {observation.get('kind')!r:.40} has no content")
    text = content if isinstance(content, str) else _text(content)
    if observation.get("kind") in ("TerminalObservation", "ExecuteBashObservation"):
        text = shell_output(text, observation.get("metadata") or {})
    header = "[An error occurred during execution.]" if observation.get("is_error") else ""
    return "\n".join(filter(None, (header, text, _text(event.get("extended_content")))))


def _message(event: dict[str, Any]) -> Message:
    kind = event["kind"]
    if kind == "SystemPromptEvent":
        parts = filter(None, (event["system_prompt"], event.get("dynamic_context")))
        return {"role": "system", "content": _text(parts)}
    if kind == "MessageEvent":
        message = event["llm_message"]
        text = _text(message["content"], event.get("extended_content"))
        if message["role"] == "assistant":
            return _reply(message, text, message.get("tool_calls") or [])
        return {"role": message["role"], "content": text}
    if kind == "ActionEvent":
        return _reply(event, _text(event.get("thought")), [event["tool_call"]])
    if kind in ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation"):
        return {"role": "tool", "tool_call_id": event["tool_call_id"], "content": _result(event)}
    if kind == "CondensationSummaryEvent":
        return {"role": "user", "content": event["summary"]}
    raise ValueError(f"an event has the kind {kind!r:.40}, which cannot be read")


def _tools(logged: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Newer versions name a Python class in place of the schema, which is no use here."""
    return logged if all("function" in tool for tool in logged) else []


def _branch(events: list[dict[str, Any]], shared: int) -> Iterator[Record]:
    view, response, reply = View(), None, Message()
    for index, event in enumerate(events):
        if event["kind"] == "Condensation":
            forgotten = set(event["forgotten_event_ids"])
            yield from view.condense(forgotten, event.get("summary"), event.get("summary_offset"))
        elif event["kind"] not in _UNSEEN:
            message = _message(event)
            same_reply = response is not None and event.get("llm_response_id") == response
            response = event.get("llm_response_id") if event["kind"] == "ActionEvent" else None
            if same_reply and response:
                reply["tool_calls"] += message["tool_calls"]
                view.events.append((event.get("id", index), []))
            else:
                reply = message
                view.events.append((event.get("id", index), [message]))
            if event["kind"] == "SystemPromptEvent":
                view.tools = _tools(event.get("tools") or [])
        if index < shared:
            view.kept = len(view.events)
    yield from view.finish()


def records(events: list[dict[str, Any]]) -> Iterator[Record]:
    places = {event.get("id"): index for index, event in enumerate(events)}
    parents: list[int | None] = []
    for index, event in enumerate(events):
        parent = event.get("parent_id")
        if parent not in (None, _ROOT) and parent not in places:
            raise ValueError(f"an event follows {parent!r:.40}, which is not in the file")
        parents.append(None if parent == _ROOT or index == 0 else places[parent] if parent else index - 1)
    replied = [
        e["kind"] == "ActionEvent" or (e.get("llm_message") or {}).get("role") == "assistant" for e in events
    ]
    for shared, own in contexts.branches(parents, replied):
        yield from _branch([events[index] for index in [*shared, *own]], len(shared))
