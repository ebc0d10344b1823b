"""Codex's rollouts: items of the Responses API, each in an envelope, among events for the screen."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from agent_rl.data.logs import blocks, contexts, responses
from agent_rl.data.logs.interface import FAULTS, Event, EventFormat, Record

_ENVELOPES = ("session_meta", "response_item", "turn_context", "event_msg", "compacted")
_FROM_CODEX = re.compile(r"\s*(# AGENTS\.md instructions|<([a-z_ ]+)[^>]*>.*</\2>\s*\Z)", re.DOTALL)
"""What Codex itself says in the user's role."""


@dataclasses.dataclass
class _Context:
    instructions: str = ""
    items: list[Event] = dataclasses.field(default_factory=list)
    kept: int = 0
    """How many of the items come from an earlier context."""

    def finish(self) -> Iterator[tuple[int, Record | ValueError]]:
        found, replied = responses.Items(), False
        for index, (line, item) in enumerate(self.items):
            if index == self.kept:
                found.messages = contexts.untaught(found.messages)
            try:
                found.add(item)
            except FAULTS as error:
                yield line, contexts.refusal(error)
                return
            replied |= index >= self.kept and any(last["role"] == "assistant" for last in found.messages[-2:])
        if replied:
            system = [{"role": "system", "content": self.instructions}] if self.instructions else []
            yield self.items[self.kept][0], {"messages": system + contexts.prompted(found.messages)}

    def turns(self) -> list[int]:
        """The index of each item that a person wrote."""
        return [
            index
            for index, (_, item) in enumerate(self.items)
            if item.get("role") == "user" and not _FROM_CODEX.match(blocks.text(item["content"]))
        ]

    def drop_summary(self, summary: str) -> None:
        """The summary is logged as a reply too, without the request for it."""
        last = self.items[-1][1] if len(self.items) > self.kept else {}
        text = blocks.text(last["content"]) if last.get("role") == "assistant" else ""
        if text and f"\n{summary}".endswith(f"\n{text}"):
            self.items.pop()
            while len(self.items) > self.kept and self.items[-1][1].get("type") == "reasoning":
                self.items.pop()

    def continued(self, items: list[Event]) -> "_Context":
        return _Context(self.instructions, items, kept=len(items))


def _compacted(context: _Context, line: int, payload: dict[str, Any]) -> list[Event]:
    if payload.get("replacement_history") is not None:
        return [(line, item) for item in payload["replacement_history"]]
    summary = {"role": "user", "content": payload["message"]}
    return [*(context.items[index] for index in context.turns()), (line, summary)]


def read(events: Iterator[Event]) -> Iterator[tuple[int, Record | ValueError]]:
    context = _Context()
    for line, event in events:
        if event.get("type") == "thread.started":
            raise ValueError(
                "`codex exec --json` leaves out the prompt and the calls; read ~/.codex/sessions"
            )
        kind, payload = event["type"], event.get("payload", event)
        if kind == "response_item":
            context.items.append((line, payload))
        elif kind == "inter_agent_communication":
            context.items.append((line, {"type": "agent_message", "content": payload.get("content")}))
        elif kind == "session_meta":
            yield from context.finish()
            instructions = payload.get("base_instructions") or ""
            context = _Context(instructions["text"] if isinstance(instructions, dict) else instructions)
        elif kind == "compacted":
            context.drop_summary(payload.get("message") or "")
            yield from context.finish()
            context = context.continued(_compacted(context, line, payload))
        elif kind == "event_msg" and payload.get("type") == "thread_rolled_back" and payload["num_turns"]:
            yield from context.finish()
            undone = context.turns()[-payload["num_turns"] :]
            context = context.continued(context.items[: undone[0]] if undone else context.items)
        elif kind not in _ENVELOPES and ("role" in payload or "call_id" in payload):
            context.items.append((line, {"type": kind}))  # It holds an item, so it must not be passed over.
        contexts.check_length(len(context.items))
    yield from context.finish()


def claims(event: dict[str, Any]) -> bool:
    return ("payload" in event and event.get("type") in _ENVELOPES) or event.get("type") == "thread.started"


FORMAT = EventFormat("codex", claims, read)
