"""Anthropic's Messages API."""

import dataclasses
import json
import uuid
from collections.abc import Sequence
from typing import Any

from agent_rl.episode import Action, Message, Tool
from agent_rl.serving.blocks import Block, BlockStream, blocks_of
from agent_rl.serving.fields import Fields, check_function, function_tool, message, reading, text_of
from agent_rl.serving.protocol import NO_THREAD, ApiError, Reply, event, unsupported

_MALFORMED = "INVALID_JSON"
"""A call's input must be an object, so a malformed call travels as its text under this key."""
_SIGNATURE = "unsigned"
_KNOWN = (
    "messages", "system", "max_tokens", "stop_sequences", "thinking", "output_config", "thread",
    "metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics",
)  # fmt: skip
_NEUTRAL: dict[str, list] = {
    "context_management": [
        {"edits": []},
        {},
        {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    ],
    "mcp_servers": [[]],
}
_TOOL_KNOWN = (
    "type",
    "name",
    "description",
    "input_schema",
    "strict",
    "cache_control",
    "eager_input_streaming",
)
_TOOL_NEUTRAL: dict[str, list] = {
    "defer_loading": [False],
    "allowed_callers": [["direct"]],
    "input_examples": [[]],
}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_THINKING: dict[str, dict] = {
    "enabled": {"enable_thinking": True}, "disabled": {"enable_thinking": False}, "adaptive": {},
}  # fmt: skip
_ERRORS = {
    401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large",
    429: "rate_limit_error",
}  # fmt: skip
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> dict[str, Any]:
    """Anthropic's shape has no `code` or `param`. They are added, for a harness to tell the caps apart."""
    kind = _ERRORS.get(error.status, "invalid_request_error")
    more = {"type": kind, "details": {"error_code": error.code}}
    return {"type": "error", "error": error.body()["error"] | more}


class Messages:
    """An `Exchange`."""

    def __init__(self, body: bytes, model: str, count_only: bool = False):
        fields = Fields.of_body(body, _KNOWN, _NEUTRAL)
        thread = fields.inner("thread", ("type", "previous_message_id"))
        if thread.values not in ({}, {"type": "create"}):
            raise ApiError("No thread is kept. Send the whole conversation.", 404, NO_THREAD, "thread")
        choice = fields.inner("tool_choice", ("type", "name", "disable_parallel_tool_use"))
        thinking = fields.inner("thinking", ("type", "budget_tokens", "display"))
        mode = thinking.read(
            "type", (str,), "enabled, disabled or adaptive", "adaptive", _THINKING.__contains__
        )
        self.request = fields.request(
            _conversation(fields, count_only),
            _tool,
            _choice(choice),
            _THINKING[mode],
            stop=fields.stops("stop_sequences"),
            max_tokens=fields.limit("max_tokens"),
            parallel_calls=not choice.flag("disable_parallel_tool_use"),
            count_only=count_only,
        )
        if count_only and self.request.stream:
            raise unsupported("stream")
        fields.inner("output_config", ("effort",)).hint("effort")
        thinking.hint("budget_tokens")
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._stream = BlockStream()

    def whole(self, replies: Sequence[Reply]) -> dict[str, Any]:
        (reply,) = replies
        if self.request.count_only:
            return {"input_tokens": reply.prompt_tokens}
        content = list(map(_written, _blocks(reply.message)))
        return {**self._head, "content": content, **_ending(reply), "usage": _usage(reply)}

    def first_events(self) -> str:
        empty: dict[str, Any] = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Reply({})),
        }
        return event({"type": "message_start", "message": self._head | empty})

    def new_events(self, so_far: Action) -> str:
        return self._block_events(so_far.to_message(0), whole=False)

    def last_events(self, replies: Sequence[Reply]) -> str:
        (reply,) = replies
        return (
            self._block_events(reply.message, whole=True)
            + event({"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)})
            + event({"type": "message_stop"})
        )

    def error_event(self, error: ApiError) -> str:
        return event(error_body(error))

    def _block_events(self, reply: Message, whole: bool) -> str:
        events: list[dict[str, Any]] = []
        for step, index, block in self._stream.steps(_blocks(reply), whole):
            kind, key = _DELTAS[block.kind]
            more: dict[str, Any] = {}
            if step == "start":
                more = {"content_block": _written(block)}
            elif step == "delta":
                more = {"delta": {"type": kind, key: block.text}}
            elif block.kind == "thought":
                signed = {"type": "signature_delta", "signature": _SIGNATURE}
                events.append({"type": "content_block_delta", "index": index, "delta": signed})
            events.append({"type": f"content_block_{step}", "index": index, **more})
        return "".join(map(event, events))


def _conversation(fields: Fields, count_only: bool) -> list[Message]:
    entries = fields.values.get("messages")
    if not isinstance(entries, list) or not entries:
        raise ApiError("messages must be a list of one or more messages.", param="messages")
    with reading("system"):
        system = text_of(fields.values.get("system"), "text")
    messages = [message("system", system)] if system else []
    for index, entry in enumerate(entries):
        with reading(f"messages[{index}]"):
            messages += _read(entry["role"], entry["content"])
    if messages[-1]["role"] == "assistant" and not count_only:
        raise ApiError(
            "A reply cannot be prefilled. End messages with a user's.",
            400,
            "unsupported_parameter",
            "messages",
        )
    return messages


def _read(role: str, content: Any) -> list[Message]:
    if role not in ("user", "assistant", "system"):
        raise ValueError("the role must be user, assistant or system.")
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    own = {"user": ("tool_result",), "assistant": ("thinking", "tool_use")}.get(role, ())
    found = {kind: [block for block in blocks if block["type"] == kind] for kind in own}
    rest = [block for block in blocks if block["type"] not in own]
    if role == "assistant":
        thought = "\n".join(block["thinking"] for block in found["thinking"])
        calls = list(map(_call, found["tool_use"]))
        return [message(role, text_of(rest, "text"), reasoning_content=thought, tool_calls=calls)]
    results = list(map(_result, found.get("tool_result", ())))
    return [*results, message(role, text_of(rest, "text"))] if rest or not results else results


def _result(block: dict[str, Any]) -> Message:
    """A failure's text stays as logs have it. One without any must not look like a success."""
    text = text_of(block.get("content"), "text") or ("Error" if block.get("is_error") else "")
    return message("tool", text, tool_call_id=block["tool_use_id"])


def _call(block: dict[str, Any]) -> dict[str, Any]:
    arguments = block["input"]
    if arguments.keys() == {_MALFORMED}:
        arguments = arguments[_MALFORMED]
    return {"id": block["id"], "function": {"name": block["name"], "arguments": arguments}}


def _tool(tool: Any) -> Tool:
    check_function(tool, "custom")
    return function_tool(Fields(tool, _TOOL_KNOWN, _TOOL_NEUTRAL, "tools"), "input_schema")


def _choice(choice: Fields) -> Any:
    kinds = (*_CHOICES, "tool")
    kind = choice.read("type", (str,), "auto, any, tool or none", "auto", kinds.__contains__)
    return _CHOICES.get(kind) or {"name": choice.values.get("name")}


def _blocks(reply: Message) -> list[Block]:
    """Those of the reply, with each malformed call wrapped."""
    calls, blocks = iter(Action.from_message(reply).calls), blocks_of(reply)
    return [
        dataclasses.replace(block, text=json.dumps({_MALFORMED: block.text}))
        if block.kind == "call" and next(calls).error
        else block
        for block in blocks
    ]


def _written(block: Block) -> dict[str, Any]:
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": block.text and _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {
        "type": "tool_use",
        "id": block.call_id,
        "name": block.name,
        "input": json.loads(block.text or "{}"),
    }


def _ending(reply: Reply) -> dict[str, Any]:
    if reply.truncated or "tool_calls" in reply.message:
        return {"stop_reason": "max_tokens" if reply.truncated else "tool_use", "stop_sequence": None}
    return {"stop_reason": "stop_sequence" if reply.stop else "end_turn", "stop_sequence": reply.stop}


def _usage(reply: Reply) -> dict[str, int]:
    return {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens}
