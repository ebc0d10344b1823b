"""The conversation that a request to the Responses API means: a stored one, and the items of its input."""

import json
from typing import Any

from agent_rl.episode import Message
from agent_rl.serving.fields import message, reading, text_of
from agent_rl.serving.protocol import ApiError

MAX_STORED_CHARACTERS = 32 * 2**20
_TEXTS = ("input_text", "output_text", "text")


class Stored:
    """The conversations of the latest responses at one address."""

    def __init__(self) -> None:
        self._kept: dict[str, str] = {}
        self._size = 0

    def keep(self, response_id: str, messages: list[Message]) -> None:
        self._kept[response_id] = text = json.dumps(messages, ensure_ascii=False)
        self._size += len(text)
        while self._size > MAX_STORED_CHARACTERS:
            self._size -= len(self._kept.pop(next(iter(self._kept))))

    def get(self, response_id: str) -> list[Message]:
        if response_id not in self._kept:
            raise ApiError(
                f"previous_response_id {response_id!r:.60} is not among the latest stored responses. "
                "Send the whole conversation in input.",
                code="previous_response_not_found",
                param="previous_response_id",
            )
        return json.loads(self._kept[response_id])


def conversation(items: Any, earlier: list[Message]) -> list[Message]:
    """A reply's reasoning, text and calls are items of their own, and become one message again."""
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items or []
    if not isinstance(items, list) or not (items or earlier):
        raise ApiError("input must be text, or a list of one or more items.", param="input")
    messages: list[Message] = []
    spoken = False
    for index, item in enumerate(items):
        with reading(f"input[{index}]"):
            kind = item.get("type") or ("message" if "role" in item else "item_reference")
            new = _read(kind, item)
        last = messages[-1] if messages else {}
        same_reply = new["role"] == last.get("role") == "assistant"
        if same_reply and (not spoken or "tool_calls" in last or "tool_calls" in new):
            _merge(last, new)
        else:
            messages.append(new)
            spoken = False
        spoken |= kind == "message"
    return earlier + messages


def _read(kind: str, item: dict[str, Any]) -> Message:
    if kind == "message":
        return message(item["role"], text_of(item["content"], *_TEXTS))
    if kind == "reasoning":
        thought = text_of(item.get("content") or item.get("summary"), "reasoning_text", "summary_text")
        return message("assistant", "", reasoning_content=thought)
    if kind == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        return message("assistant", "", tool_calls=[{"id": item["call_id"], "function": function}])
    if kind == "function_call_output":
        return message("tool", text_of(item["output"], *_TEXTS), tool_call_id=item["call_id"])
    raise ValueError(
        f"an item of the type {kind!r:.40} is not supported. Send messages, reasoning, function calls and "
        "their outputs in full."
    )


def _merge(reply: Message, part: Message) -> None:
    for key in ("content", "reasoning_content"):
        if part.get(key):
            reply[key] = "\n".join(filter(None, [reply.get(key), part[key]]))
    if "tool_calls" in part:
        reply.setdefault("tool_calls", []).extend(part["tool_calls"])
