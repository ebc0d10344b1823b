"""OpenAI's Responses API."""

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from agent_rl.episode import Action, Message, Tool
from agent_rl.serving.blocks import Block, BlockStream, blocks_of
from agent_rl.serving.fields import OPENAI_LABELS, Fields, check_function, function_tool
from agent_rl.serving.items import Stored, conversation
from agent_rl.serving.protocol import ApiError, Reply, event, unsupported

_KNOWN = (
    "input", "instructions", "previous_response_id", "max_output_tokens", "parallel_tool_calls", "reasoning",
    "text", "include", "client_metadata", *OPENAI_LABELS,
    "max_tool_calls",  # It counts only the calls of built-in tools.
)  # fmt: skip
_NEUTRAL: dict[str, list] = {
    "top_logprobs": [0], "background": [False], "truncation": ["disabled"], "context_management": [[]],
}  # fmt: skip
_TOOL_KNOWN = ("type", "name", "description", "parameters", "strict")
_TOOL_NEUTRAL: dict[str, list] = {"defer_loading": [False], "allowed_callers": [["direct"]]}
_ECHOED = (
    "instructions", "previous_response_id", "max_output_tokens", "parallel_tool_calls", "tools",
    "tool_choice", "metadata",
)  # fmt: skip
_NAMES = {
    "thought": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
}


class Response:
    """An `Exchange`. Unless the request says otherwise, its conversation is kept in `stored`."""

    def __init__(self, body: bytes, model: str, stored: Stored):
        fields = Fields.of_body(body, _KNOWN, _NEUTRAL)
        previous = fields.read("previous_response_id", (str,), "a response's id")
        self._messages = conversation(fields.values.get("input"), stored.get(previous) if previous else [])
        instructions = fields.read("instructions", (str,), "text")
        reasoning = fields.inner(
            "reasoning",
            ("effort", "summary", "generate_summary"),
            {"context": ["auto"], "mode": ["standard"]},
        )
        self.request = fields.request(
            [{"role": "system", "content": instructions}, *self._messages]
            if instructions
            else self._messages,
            _tool,
            _choice(fields.values.get("tool_choice", "auto")),
            reasoning.effort("effort"),
            max_tokens=fields.limit("max_output_tokens"),
            parallel_calls=fields.flag("parallel_tool_calls", True),
            logprobs="message.output_text.logprobs" in fields.read("include", (list,), "a list", []),
        )
        fields.inner("text", ("verbosity",), {"format": [{"type": "text"}]}).hint("verbosity", "medium")
        self._stored = stored if fields.flag("store", True) else None
        self._id = uuid.uuid4().hex
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "parallel_tool_calls": True,
            "tools": [],
            "tool_choice": "auto",
            **{name: fields.values[name] for name in _ECHOED if name in fields.values},
        }
        self._stream, self._numbers = BlockStream(), itertools.count()

    def whole(self, replies: Sequence[Reply]) -> dict[str, Any]:
        (reply,) = replies
        if self._stored:
            self._stored.keep(self._head["id"], [*self._messages, reply.message])
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        return self._head | {
            "status": _status(reply),
            "incomplete_details": {"reason": "max_output_tokens"} if reply.truncated else None,
            "output": [self._item(index, block, reply) for index, block in enumerate(_blocks(reply.message))],
            "usage": usage,
        }

    def first_events(self) -> str:
        response = self._head | {"status": "in_progress", "output": []}
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def new_events(self, so_far: Action) -> str:
        return "".join(self._block_events(blocks_of(so_far.to_message(0)), Reply({}), whole=False))

    def last_events(self, replies: Sequence[Reply]) -> str:
        (reply,) = replies
        events = "".join(self._block_events(_blocks(reply.message), reply, whole=True))
        return events + self._event(_status(reply), response=self.whole(replies))

    def error_event(self, error: ApiError) -> str:
        fields = {"code": error.code, "message": error.message, "param": error.param}
        return event({"type": "error", "sequence_number": next(self._numbers), **fields})

    def _block_events(self, blocks: Sequence[Block], reply: Reply, whole: bool) -> Iterator[str]:
        for step, index, block in self._stream.steps(blocks, whole):
            item, name, call = self._item(index, block, reply), _NAMES[block.kind][1], block.kind == "call"
            place = {"item_id": item["id"], "output_index": index} | ({} if call else {"content_index": 0})
            extra: dict[str, Any] = {"logprobs": []} if block.kind == "text" else {}
            if step == "start":
                opened: dict[str, Any] = item | {"status": "in_progress"} | ({} if call else {"content": []})
                yield self._event("output_item.added", output_index=index, item=opened)
                if not call:
                    yield self._event("content_part.added", **place, part=item["content"][0])
            elif step == "delta":
                yield self._event(f"{name}.delta", **place, delta=block.text, **extra)
            else:
                extra |= {"name": block.name, "arguments": block.text} if call else {"text": block.text}
                yield self._event(f"{name}.done", **place, **extra)
                if not call:
                    yield self._event("content_part.done", **place, part=item["content"][0])
                yield self._event("output_item.done", output_index=index, item=item)

    def _item(self, index: int, block: Block, reply: Reply) -> dict[str, Any]:
        prefix, name = _NAMES[block.kind]
        item = {"id": f"{prefix}_{self._id}{index}", "status": _status(reply)}
        part: dict[str, Any] = {"type": name, "text": block.text}
        if block.kind == "thought":
            return {**item, "type": "reasoning", "status": "completed", "summary": [], "content": [part]}
        if block.kind == "text":
            part |= {"annotations": [], "logprobs": reply.logprob_entries()}
            return {**item, "type": "message", "role": "assistant", "content": [part]}
        call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        return {**item, "type": "function_call", **call}

    def _event(self, name: str, /, **fields: Any) -> str:
        return event({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})


def _blocks(reply: Message) -> list[Block]:
    """A reply without text or calls gets an empty message, or it would vanish from a client's history."""
    return blocks_of(reply) + ([] if reply["content"] or "tool_calls" in reply else [Block("text", "")])


def _status(reply: Reply) -> str:
    return "incomplete" if reply.truncated else "completed"


def _tool(tool: Any) -> Tool:
    check_function(tool, "function")
    return function_tool(Fields(tool, _TOOL_KNOWN, _TOOL_NEUTRAL, "tools"), "parameters")


def _choice(choice: Any) -> Any:
    match choice:
        case "auto" | "none" | "required" | {"type": "function", "name": str()}:
            return choice
    raise unsupported("tool_choice", "Use auto, none or required, or name a function.")
