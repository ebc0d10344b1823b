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
_CACHE_MARK = "__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__"


@dataclasses.dataclass
class _Node:
    line: int
    parent: Any
    """The uuid of an event, or None."""
    entries: list[Message]
    is_reply: bool
    snapshot: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The system prompt and the tools, which only newer versions log."""
    fault: Exception | None = None


@dataclasses.dataclass
class _Thread:
    """Where the main agent or one subagent has got to."""

    event: Any = None
    node: int | None = None
    callers: dict[Any, int] = dataclasses.field(default_factory=dict)
    """The node that made each call."""
    segment: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The latest events before the last compaction, if it kept them."""


class _Tree:
    def __init__(self) -> None:
        self.parents: dict[Any, Any] = {}
        """By the uuid of every event."""
        self._places: dict[Any, int] = {}
        """The node of each event that the model saw or wrote."""
        self._nodes: list[_Node] = []
        self._threads: dict[Any, _Thread] = {}

    def add(self, line: int, event: dict[str, Any]) -> None:
        uuid = event.get("uuid") or len(self.parents)
        if uuid in self.parents:  # A resumed session may write its history again.
            return
        agent = event.get("parent_tool_use_id") or event.get("agentId") or True
        key = (
            _session(event),
            agent if event.get("isSidechain") or event.get("parent_tool_use_id") else None,
        )
        if event.get("subtype") == "compact_boundary":
            self._threads[key] = _Thread(
                segment=(event.get("compactMetadata") or {}).get("preservedSegment") or {}
            )
        thread = self._threads.setdefault(key, _Thread())
        parent = event.get("parentUuid", thread.event)
        if thread.segment and thread.node is not None and parent == thread.segment["tailUuid"]:
            parent = thread.event
        self.parents[uuid], thread.event = parent, uuid
        try:
            self._place(line, uuid, event, thread)
        except FAULTS as error:  # Only the contexts that hold this event are lost.
            self._places[uuid] = thread.node = len(self._nodes)
            self._nodes.append(_Node(line, parent, [{}], is_reply=True, fault=error))

    def _place(self, line: int, uuid: Any, event: dict[str, Any], thread: _Thread) -> None:
        attachment = event.get("attachment") or {}
        if attachment.get("type") == "prompt_snapshot" and thread.node is not None:
            self._nodes[thread.node].snapshot |= attachment
        if entry := _entry(event):
            place = self._joined(entry, event, thread, self.parents[uuid])
            if place is None:
                kept = self._kept(thread.segment) if thread.node is None else []
                entries = [entry, *kept] if thread.segment.get("anchorUuid") == uuid else [*kept, entry]
                place = thread.node = len(self._nodes)
                self._nodes.append(
                    _Node(line, self.parents[uuid], entries, is_reply=entry["role"] == "assistant")
                )
            self._places[uuid] = place
            thread.callers.update(dict.fromkeys(_ids(entry, "tool_use", "id"), place))

    def _joined(self, entry: Message, event: dict[str, Any], thread: _Thread, parent: Any) -> int | None:
        """Adds a part of a reply, a result or a reminder to its node. None if the entry starts a node."""
        place = thread.node
        if entry["role"] == "assistant":
            first = {} if place is None else self._nodes[place].entries[0]
            if place is None or first.get("role") != "assistant" or first["id"] != entry["id"]:
                return None
            if not entry["id"] and (len(self._nodes[place].entries) > 1 or self._places.get(parent) != place):
                return None  # Without ids, only the events in a row are one reply.
            first["content"] += [block for block in entry["content"] if block not in first["content"]]
            first["weight"] = min(first["weight"], entry["weight"])
            return place
        if event["type"] == "user":
            call, *_ = *_ids(entry, "tool_result", "tool_use_id"), event.get("sourceToolUseID")
            place = thread.callers.get(call) if call else None
        if place is not None and entry not in self._nodes[place].entries:
            self._nodes[place].entries.append(entry)
        return place

    def _ancestors(self, uuid: Any) -> Iterator[Any]:
        for _ in range(len(self.parents) + 2):
            if uuid is None:
                return
            yield uuid
            uuid = self.parents.get(uuid)
        raise ValueError("the events follow each other in a circle")

    def _kept(self, segment: dict[str, Any]) -> list[Message]:
        places = set()
        for uuid in self._ancestors(segment.get("tailUuid")):
            places.add(self._places.get(uuid, -1))
            if uuid == segment["headUuid"]:
                break
        return contexts.untaught(e for place in sorted(places - {-1}) for e in self._nodes[place].entries)

    def _parent(self, node: _Node) -> int | ValueError | None:
        for uuid in self._ancestors(node.parent):
            if uuid in self._places:
                return self._places[uuid]
            if uuid not in self.parents and node is not self._nodes[0]:
                return ValueError(f"this message follows the event {uuid!r:.40}, which is not in the file")
        return None

    def records(self) -> Iterator[tuple[int, Record | ValueError]]:
        parents = [self._parent(node) for node in self._nodes]
        known = [parent if isinstance(parent, int) else None for parent in parents]
        for shared, own in contexts.branches(known, [node.is_reply for node in self._nodes]):
            messages: list[Message] = []
            snapshot: dict[str, Any] = {}
            try:
                for index in [*shared, *own]:
                    if isinstance(fault := self._nodes[index].fault or parents[index], Exception):
                        raise fault
                    if index == own[0]:
                        messages = contexts.untaught(messages)
                    messages += chat.messages(self._nodes[index].entries)
                    snapshot |= self._nodes[index].snapshot
            except FAULTS as error:
                yield self._nodes[index].line, contexts.refusal(error)
            else:
                opening = self._nodes[[*shared, *own][0]]
                if not all(uuid in self.parents for uuid in self._ancestors(opening.parent)):
                    messages = contexts.untaught(messages)  # The file starts in the middle of a session.
                yield self._nodes[own[0]].line, _record(messages, snapshot)


def _record(messages: list[Message], snapshot: dict[str, Any]) -> Record:
    prompt = "\n\n".join(part for part in snapshot.get("systemPrompt") or () if part != _CACHE_MARK)
    system = [{"role": "system", "content": prompt}] if prompt else []
    tools = [tool["schema"] for tool in snapshot.get("tools") or () if "schema" in tool]
    return {"messages": system + contexts.prompted(messages), "tools": tools}


def _session(event: dict[str, Any]) -> Any:
    return event.get("sessionId") or event.get("session_id")


def _ids(entry: Message, kind: str, key: str) -> list[Any]:
    return [block.get(key) for block in entry["content"] if block.get("type") == kind]


def _blocks(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _entry(event: dict[str, Any]) -> Message | None:
    """The message in an event, unless the event is only for the screen."""
    kind = event.get("type")
    if kind == "attachment" and event.get("rendered"):
        return {
            "role": "user",
            "content": [b for part in event["rendered"] for b in _blocks(part["content"])],
        }
    if kind == "attachment" and event["attachment"].get("type") == "queued_command":
        return {"role": "user", "content": _blocks(event["attachment"]["prompt"])}
    if kind not in ("user", "assistant"):
        if kind != "api-request-blob" and chat.is_message(event.get("message")):  # A blob is a copy.
            raise ValueError(f"a message is in an event of the unknown type {kind!r:.40}")
        return None
    message = event["message"]
    if event.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
        return None
    entry = {"role": kind, "content": _blocks(message["content"])}
    if kind == "assistant":  # `stream-json` has only the calls of a subagent, without its text.
        is_partial = event.get("parent_tool_use_id") or message.get("stop_reason") == "max_tokens"
        entry |= {"id": message.get("id"), "weight": 0 if is_partial else 1}
    return entry


def read(events: Iterator[Event]) -> Iterator[tuple[int, Record | ValueError]]:
    tree, sessions = _Tree(), set[Any]()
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
    if "role" in event:
        return False
    kind = event.get("type")
    if kind in ("user", "assistant"):
        return isinstance(event.get("message"), dict)
    is_init = kind == "system" and event.get("subtype") == "init"
    return is_init or kind == "file-history-snapshot" or "leafUuid" in event or "parentUuid" in event


FORMAT = EventFormat("claude-code", claims, read)
