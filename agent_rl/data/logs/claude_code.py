"""Claude Code's session files, and its `stream-json` output.

A session is a tree, in which each event names its parent. A reply is spread over an event for each block,
and the results of parallel calls hang from different ones, so a reply with its results is one node here.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from agent_rl.data.logs import chat, contexts
from agent_rl.data.logs.interface import FAULTS, Event, EventFormat, Record
from agent_rl.episode import Message

_BATCH = 10_000
"""Sessions in one file may interleave, so they are finished only once this many events are held."""


@dataclasses.dataclass
class _Node:
    line: int
    parent: Any
    """The uuid of an event, or None."""
    entries: list[dict[str, Any]]

    @property
    def is_reply(self) -> bool:
        return self.entries[0]["role"] == "assistant"


class _Tree:
    def __init__(self) -> None:
        self.nodes: list[_Node] = []
        self.parents: dict[Any, Any] = {}
        """By the uuid of every event."""
        self._places: dict[Any, int] = {}
        """The node of each event that the model saw or wrote."""
        self._callers: dict[Any, int] = {}
        self._last_events: dict[Any, Any] = {}
        self._last_nodes: dict[Any, int] = {}

    def add(self, line: int, event: dict[str, Any]) -> None:
        uuid = event.get("uuid") or len(self.parents)
        if uuid in self.parents:  # A resumed session may write its history again.
            return
        thread = (_session(event), *map(event.get, ("parent_tool_use_id", "agentId")), _is_side(event))
        if event.get("subtype") == "compact_boundary":
            self._last_events.pop(thread, None)
            self._last_nodes.pop(thread, None)
        parent = self.parents[uuid] = event.get("parentUuid", self._last_events.get(thread))
        self._last_events[thread] = uuid
        if not (entry := _entry(event)):
            return
        place = self._joined(entry, event, thread)
        if place is None:
            place = self._last_nodes[thread] = len(self.nodes)
            self.nodes.append(_Node(line, parent, [entry]))
        elif entry["role"] == "assistant":
            content = self.nodes[place].entries[0]["content"]
            content += [block for block in entry["content"] if block not in content]
        elif entry not in self.nodes[place].entries:
            self.nodes[place].entries.append(entry)
        self._places[uuid] = place
        self._callers.update({(thread, call): place for call in _ids(entry, "tool_use", "id")})

    def _joined(self, entry: dict[str, Any], event: dict[str, Any], thread: Any) -> int | None:
        """The reply that this entry is a part of, or answers."""
        if entry["role"] == "user":
            calls = [*_ids(entry, "tool_result", "tool_use_id"), event.get("sourceToolUseID")]
            return self._callers.get((thread, calls[0])) if calls[0] else None
        last = self._last_nodes.get(thread)
        if last is not None and entry["id"] and self.nodes[last].entries[0].get("id") == entry["id"]:
            return last
        return None

    def _parent(self, node: _Node) -> int | ValueError | None:
        uuid = node.parent
        for _ in range(len(self.parents) + 1):
            if uuid is None or uuid in self._places:
                return self._places.get(uuid)
            if uuid not in self.parents:
                return ValueError(f"this message follows the event {uuid!r:.40}, which is not in the file")
            uuid = self.parents[uuid]
        raise ValueError("the events follow each other in a circle")

    def records(self) -> Iterator[tuple[int, Record | ValueError]]:
        parents = [self._parent(node) for node in self.nodes]
        for shared, own in contexts.branches([p if isinstance(p, int) else None for p in parents]):
            if not any(self.nodes[index].is_reply for index in own):
                continue
            messages: list[Message] = []
            try:
                for index in [*shared, *own]:
                    if isinstance(fault := parents[index], ValueError):
                        raise fault
                    if index == own[0]:
                        messages = contexts.untaught(messages)
                    messages += chat.messages(self.nodes[index].entries)
            except FAULTS as error:
                yield self.nodes[index].line, ValueError(error)
            else:
                yield self.nodes[own[0]].line, {"messages": contexts.prompted(messages)}


def _session(event: dict[str, Any]) -> Any:
    return event.get("sessionId") or event.get("session_id")


def _is_side(event: dict[str, Any]) -> bool:
    return bool(event.get("isSidechain"))


def _ids(entry: dict[str, Any], kind: str, key: str) -> list[Any]:
    return [block.get(key) for block in entry["content"] if block.get("type") == kind]


def _entry(event: dict[str, Any]) -> dict[str, Any] | None:
    """The message in an event, unless the event is only for the screen."""
    kind, attachment = event.get("type"), event.get("attachment")
    if kind == "attachment" and attachment and attachment.get("type") == "queued_command":
        kind, message = "user", {"content": attachment["prompt"]}
    elif kind in ("user", "assistant"):
        message = event["message"]
    else:
        return None
    if event.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
        return None
    content = message["content"]
    content = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
    return {"role": kind, "content": content} | ({"id": message.get("id")} if kind == "assistant" else {})


def read(events: Iterator[Event]) -> Iterator[tuple[int, Record | ValueError]]:
    tree, sessions = _Tree(), set()
    for line, event in events:
        if (session := _session(event)) and session not in sessions:
            if len(tree.parents) >= _BATCH and not event.get("parentUuid"):
                yield from tree.records()
                tree, sessions = _Tree(), set()
            sessions.add(session)
        if event.get("type") != "stream_event":  # A piece of a reply that follows whole.
            tree.add(line, event)
        contexts.check_length(len(tree.parents))
    yield from tree.records()


def claims(event: dict[str, Any]) -> bool:
    kind = event.get("type")
    if kind in ("user", "assistant"):
        return isinstance(event.get("message"), dict) and "role" not in event
    is_init = kind == "system" and event.get("subtype") == "init"
    return is_init or kind == "file-history-snapshot" or "leafUuid" in event or "parentUuid" in event


FORMAT = EventFormat("claude-code", claims, read)
