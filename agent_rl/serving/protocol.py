"""Reads chat completion requests, and writes replies and errors, in OpenAI's shapes."""

import dataclasses
import json
import time
import uuid
from typing import Any

from agent_rl.episode import Message, Tool, plain_message
from agent_rl.errors import UsageError
from agent_rl.text import storable

MAX_REQUEST_BYTES = 4 * 2**20
MAX_STOP_STRINGS = 16

_READ = (
    "messages", "tools", "tool_choice", "parallel_tool_calls", "stop", "max_tokens", "max_completion_tokens",
    "temperature", "seed", "stream", "stream_options", "model",
)  # fmt: skip
_LABELS = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
_ONLY = {"n": 1, "logprobs": False, "logit_bias": {}, "response_format": {"type": "text"}}
_NEUTRAL_SAMPLING = {"top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}


@dataclasses.dataclass
class ApiError(Exception):
    """A refused request."""

    message: str
    status: int = 400
    code: str = "invalid_value"
    param: str | None = None

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def __reduce__(self) -> tuple:
        return ApiError, dataclasses.astuple(self)


def context_full(max_tokens: int) -> ApiError:
    """Harnesses look for this code, and some for these words, to compact their history."""
    message = f"This model's maximum context length is {max_tokens} tokens. Shorten the messages."
    return ApiError(message, code="context_length_exceeded", param="messages")


@dataclasses.dataclass(frozen=True)
class ChatRequest:
    """A checked request. Two are equal if they ask the same of the model."""

    messages: list[Message]
    tools: list[Tool]
    stop: tuple[str, ...]
    max_tokens: int | None
    parallel_calls: bool
    temperature: float = dataclasses.field(compare=False)
    seed: int | None = dataclasses.field(compare=False)
    other_sampling: tuple[str, ...] = dataclasses.field(compare=False)
    """The parameters that ask for more than a temperature, which the sampler does not have."""
    stream: bool = dataclasses.field(compare=False)
    stream_usage: bool = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Reply:
    message: Message
    truncated: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0


def unsupported(name: str, cure: str = "Leave it out.") -> ApiError:
    return ApiError(
        f"The parameter {name!r:.60} is not supported. {cure}", 400, "unsupported_parameter", name
    )


def read_request(body: bytes) -> ChatRequest:
    """The request in `body`, or an `ApiError` that names what is wrong with it."""
    try:
        values = json.loads(storable(json.dumps(json.loads(body), ensure_ascii=False, allow_nan=False)))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(values, dict):
        raise ApiError("The body must be a JSON object.", code="invalid_json")
    values = {name: value for name, value in values.items() if value is not None}
    for name, value in values.items():
        if name in _ONLY and value != _ONLY[name]:
            raise unsupported(name, f"Leave it out, or set it to {json.dumps(_ONLY[name])}.")
        if name not in (*_READ, *_LABELS, *_ONLY, *_NEUTRAL_SAMPLING):
            raise unsupported(name)

    def read(name: str, kinds: tuple[type, ...], expected: str, default: Any, valid: Any = None) -> Any:
        value = values.get(name, default)
        if name in values and (type(value) not in kinds or (valid and not valid(value))):
            raise ApiError(f"{name} must be {expected}.", param=name)
        return value

    choice = values.get("tool_choice", "auto")
    if choice not in ("auto", "required", "none"):
        raise unsupported("tool_choice", "A call cannot be forced: use auto or none.")
    tools = read(
        "tools", (list,), 'a list of {"type": "function", "function": {"name": ...}}', [], _are_tools
    )
    if choice == "required" and not tools:  # With tools it acts as auto, since smolagents always sends it.
        raise ApiError("tool_choice=required needs tools.", param="tool_choice")
    stop = read("stop", (str, list), f"a string, or up to {MAX_STOP_STRINGS} of them", [], _are_stops)
    limits = [
        read(name, (int,), "a whole number above 0", None, lambda limit: limit > 0)
        for name in ("max_completion_tokens", "max_tokens")
    ]
    return ChatRequest(
        _messages(values.get("messages")),
        [] if choice == "none" else tools,
        tuple(filter(None, [stop] if isinstance(stop, str) else stop)),
        limits[0] or limits[1],
        read("parallel_tool_calls", (bool,), "true or false", True),
        float(read("temperature", (int, float), "a number from 0 to 2", 1, lambda value: 0 <= value <= 2)),
        read("seed", (int,), "a whole number", None),
        tuple(name for name, neutral in _NEUTRAL_SAMPLING.items() if values.get(name, neutral) != neutral),
        read("stream", (bool,), "true or false", False),
        bool(read("stream_options", (dict,), "an object", {}).get("include_usage")),
    )


def _are_stops(stop: str | list) -> bool:
    return isinstance(stop, str) or (len(stop) <= MAX_STOP_STRINGS and all(type(s) is str for s in stop))


def _are_tools(tools: list) -> bool:
    functions = [tool.get("function") if isinstance(tool, dict) else None for tool in tools]
    return all(
        isinstance(function, dict)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("description") or "", str)
        and isinstance(function.get("parameters") or {}, dict)
        for function in functions
    )


def _messages(given: Any) -> list[Message]:
    if not isinstance(given, list) or not given:
        raise ApiError("messages must be a list of one or more messages.", param="messages")
    messages: list[Message] = []
    names: dict[str, str] = {}
    for index, entry in enumerate(given):
        try:
            message = plain_message(entry)
        except UsageError as error:
            raise ApiError(str(error), param=f"messages[{index}]") from None
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message.get("tool_call_id") in names:  # Some templates print it, and clients leave it out.
            message.setdefault("name", names[message["tool_call_id"]])
        messages.append(message)
    return messages


class Completion:
    """Writes the reply to one request, whole or as server-sent events."""

    def __init__(self, request: ChatRequest, model: str):
        self._request = request
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._sent = 0

    def whole(self, reply: Reply) -> dict[str, Any]:
        message = reply.message
        if "tool_calls" in message:
            message = {**message, "content": message["content"] or None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def first_event(self) -> str:
        return self._delta({"role": "assistant", "content": ""})

    def text_event(self, text: str) -> str:
        """What is new in `text`, the content so far."""
        new, self._sent = text[self._sent :], max(self._sent, len(text))
        return self._delta({"content": new}) if new else ""

    def last_events(self, reply: Reply) -> str:
        message, events = reply.message, []
        if "reasoning_content" in message:
            events.append(self._delta({"reasoning_content": message["reasoning_content"]}))
        events.append(self.text_event(message["content"]))
        for index, call in enumerate(message.get("tool_calls", ())):
            events.append(self._delta({"tool_calls": [{"index": index, **call}]}))
        events.append(self._delta({}, _finish_reason(reply)))
        if self._request.stream_usage:
            events.append(self._chunk(choices=[], usage=_usage(reply)))
        return "".join(events) + "data: [DONE]\n\n"

    def _delta(self, delta: dict[str, Any], finish_reason: str | None = None) -> str:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, **fields: Any) -> str:
        return event({**self._head, "object": "chat.completion.chunk", **fields})


def event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _finish_reason(reply: Reply) -> str:
    return "length" if reply.truncated else "tool_calls" if "tool_calls" in reply.message else "stop"


def _usage(reply: Reply) -> dict[str, int]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
