"""The one request, reply and refusal that every API is translated to and from."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from agent_rl.cutoffs import NO_CUTOFFS, Cutoffs
from agent_rl.episode import Action, Message, Tool

MAX_REQUEST_BYTES = 4 * 2**20
NO_THREAD = "thread_not_found"
"""The code at which Anthropic's client sends the whole conversation again, unseen by its caller."""


@dataclasses.dataclass
class ApiError(Exception):
    """A refused request."""

    message: str
    status: int = 400
    code: str = "invalid_value"
    param: str | None = None

    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def __reduce__(self) -> tuple:
        return ApiError, dataclasses.astuple(self)


def context_full(max_tokens: int) -> ApiError:
    """Harnesses look for this code, or for OpenAI's or Anthropic's words, to compact their history."""
    message = (
        f"The prompt is too long. This model's maximum context length is {max_tokens} tokens. "
        "Shorten the messages."
    )
    return ApiError(message, code="context_length_exceeded", param="messages")


def unsupported(name: str, cure: str = "Leave it out.") -> ApiError:
    return ApiError(
        f"The parameter {name!r:.60} is not supported. {cure}", 400, "unsupported_parameter", name
    )


@dataclasses.dataclass(frozen=True)
class ChatRequest:
    """A checked request. Two are equal if they ask the same of the model."""

    messages: list[Message]
    tools: list[Tool]
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    parallel_calls: bool = True
    must_call: bool | str = False
    """Whether the reply must hold a call, or the name of the tool that it must call."""
    template: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    count_only: bool = False
    """Whether it asks only for the length of its prompt."""
    samples: int = 1
    logprobs: bool = False
    temperature: float = dataclasses.field(default=1.0, compare=False)
    seed: int | None = dataclasses.field(default=None, compare=False)
    cutoffs: Cutoffs = dataclasses.field(default=NO_CUTOFFS, compare=False)
    penalties: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """The names of those that it asks for. The sampler has none."""
    stream: bool = dataclasses.field(default=False, compare=False)


@dataclasses.dataclass(frozen=True)
class Reply:
    message: Message
    truncated: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    stop: str | None = None
    """The request's stop string that ended it."""
    logprobs: Sequence[tuple[str, float]] = ()
    """Each sampled token's text and log-probability, if they were asked for."""
    index: int = 0
    """Which of the request's samples it is."""

    def logprob_entries(self) -> list[dict[str, Any]]:
        """In OpenAI's shape."""
        return [
            {"token": token, "logprob": logprob, "bytes": list(token.encode()), "top_logprobs": []}
            for token, logprob in self.logprobs
        ]


class Exchange(Protocol):
    """One request in some API. It writes the answer in the same API, whole or as server-sent events."""

    request: ChatRequest

    def whole(self, replies: Sequence[Reply]) -> dict[str, Any]: ...

    def first_events(self) -> str: ...

    def new_events(self, so_far: Action) -> str:
        """What is new in the text and the reasoning of a reply that still grows."""
        ...

    def last_events(self, replies: Sequence[Reply]) -> str: ...

    def error_event(self, error: ApiError) -> str: ...


def event(value: dict[str, Any]) -> str:
    """A server-sent event, which is named after its `type` if it has one."""
    name = f"event: {value['type']}\n" if "type" in value else ""
    return f"{name}data: {json.dumps(value)}\n\n"
