"""OpenAI's chat completions."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from agent_rl.episode import Action, Tool, plain_message
from agent_rl.serving.fields import OPENAI_LABELS, Fields, check_function, reading
from agent_rl.serving.protocol import ApiError, Reply, event, unsupported

MAX_SAMPLES = 128

_COUNTS = range(1, MAX_SAMPLES + 1)
_NUMBERS = (int, float, bool)
"""Clients write 1.0 for 1, and 0 for false."""
_KNOWN = (
    "messages", "parallel_tool_calls", "stop", "max_tokens", "max_completion_tokens", "n", "logprobs",
    "reasoning_effort", "verbosity", "prediction", *OPENAI_LABELS,
)  # fmt: skip
_NEUTRAL: dict[str, list] = {
    "top_logprobs": [0],
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "add_generation_prompt": [True],
    "continue_final_message": [False],
}


class Completion:
    """An `Exchange`."""

    def __init__(self, body: bytes, model: str):
        fields = Fields.of_body(body, _KNOWN, _NEUTRAL)
        entries = fields.values.get("messages")
        if not isinstance(entries, list) or not entries:
            raise ApiError("messages must be a list of one or more messages.", param="messages")
        messages = []
        for index, entry in enumerate(entries):
            with reading(f"messages[{index}]"):
                messages.append(plain_message(entry))
        limits = [fields.limit("max_completion_tokens"), fields.limit("max_tokens")]
        self.request = fields.request(
            messages,
            _tool,
            _choice(fields.values.get("tool_choice", "auto")),
            fields.effort("reasoning_effort"),
            stop=fields.stops("stop"),
            max_tokens=limits[0] or limits[1],
            parallel_calls=fields.flag("parallel_tool_calls", True),
            samples=int(fields.read("n", _NUMBERS, f"from 1 to {MAX_SAMPLES}", 1, _COUNTS.__contains__)),
            logprobs=bool(
                fields.read("logprobs", _NUMBERS, "true or false", False, (False, True).__contains__)
            ),
        )
        fields.hint("verbosity", "medium")
        self._stream_usage = fields.read("stream_options", (dict,), "an object", {}).get("include_usage")
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._sent: dict[tuple[int, str], int] = {}

    def whole(self, replies: Sequence[Reply]) -> dict[str, Any]:
        choices = []
        for reply in replies:
            message = reply.message
            if "tool_calls" in message:
                message = {**message, "content": message["content"] or None}
            choices.append({"index": reply.index, "message": message, **self._ending(reply)})
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": _usage(replies)}

    def first_events(self) -> str:
        opening = {"role": "assistant", "content": ""}
        return "".join(self._delta(index, opening) for index in range(self.request.samples))

    def new_events(self, so_far: Action, index: int = 0) -> str:
        events = ""
        for key, text in (("reasoning_content", so_far.reasoning), ("content", so_far.text)):
            if new := text[self._sent.get((index, key), 0) :]:
                self._sent[index, key] = len(text)
                events += self._delta(index, {key: new})
        return events

    def last_events(self, replies: Sequence[Reply]) -> str:
        events = []
        for reply in replies:
            events.append(self.new_events(Action.from_message(reply.message), reply.index))
            for number, call in enumerate(reply.message.get("tool_calls", ())):
                events.append(self._delta(reply.index, {"tool_calls": [{"index": number, **call}]}))
            events.append(self._delta(reply.index, {}, **self._ending(reply)))
        if self._stream_usage:
            events.append(self._chunk(choices=[], usage=_usage(replies)))
        return "".join(events) + "data: [DONE]\n\n"

    def error_event(self, error: ApiError) -> str:
        return event(error.body())

    def _ending(self, reply: Reply) -> dict[str, Any]:
        reason = "length" if reply.truncated else "tool_calls" if "tool_calls" in reply.message else "stop"
        logprobs = {"content": reply.logprob_entries(), "refusal": None} if self.request.logprobs else None
        return {"logprobs": logprobs, "finish_reason": reason}

    def _delta(self, index: int, delta: dict[str, Any], **ending: Any) -> str:
        return self._chunk(choices=[{"index": index, "delta": delta, "finish_reason": None, **ending}])

    def _chunk(self, **fields: Any) -> str:
        return event({**self._head, "object": "chat.completion.chunk", **fields})


def _tool(tool: Any) -> Tool:
    if not tool.get("function"):
        check_function(tool, "function")
    return tool


def _choice(choice: Any) -> Any:
    match choice:
        case "auto" | "none" | "required":
            return choice
        case {"type": "function", "function": {"name": str(name)}}:
            return {"name": name}
    raise unsupported("tool_choice", "Use auto, none or required, or name a function.")


def _usage(replies: Sequence[Reply]) -> dict[str, int]:
    prompt, sampled = replies[0].prompt_tokens, sum(reply.completion_tokens for reply in replies)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
