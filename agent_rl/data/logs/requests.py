"""Logs of an API's traffic: a request to a chat API, and beside it the response."""

from collections.abc import Iterator
from typing import Any

from agent_rl.data.logs import blocks, chat, plain
from agent_rl.data.logs.interface import Record, RecordFormat
from agent_rl.episode import Message

_REQUEST_KEYS = ("request", "request_body", "body", "modelInput", "params", "kwargs", "input", "inputs")
_RESPONSE_KEYS = (
    "response", "response_body", "choices", "completion", "chosen", "preferred_output",
    "output", "modelOutput", "outputs", "result", "reply",
)  # fmt: skip
_ANY_RESPONSE_KEY = frozenset(_RESPONSE_KEYS)
_OF_TEXT = ("response", "completion", "chosen", "reply")
"""Where bare text is a reply. An `output` or a `result` may as well be a verdict."""
_OF_AN_API = ("response", "response_body", "choices")
_REASON_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_UNFINISHED = (
    "length", "abort", "max_tokens", "model_context_window_exceeded", "content_filter", "content_filtered",
    "guardrail_intervened", "safety", "recitation", "blocklist", "prohibited_content", "spii",
)  # fmt: skip


def _request(row: dict[str, Any]) -> dict[str, Any] | None:
    if chat.has_messages(row):
        return row
    for key in _REQUEST_KEYS:
        inner = blocks.parsed(row.get(key))
        if isinstance(inner, dict) and (found := _request(inner)):
            return found
        if key == "input" and isinstance(inner, list) and inner and all(map(chat.is_message, inner)):
            return {"messages": inner}
    return None


def _response(row: dict[str, Any], is_beside: bool) -> Any:
    """What answers the request. `is_beside` says that the request is under a key of its own."""
    for key in _RESPONSE_KEYS:
        value = row.get(key)
        if isinstance(value, str) and value:
            inner = blocks.parsed(value)
            if isinstance(inner, dict) and inner.keys() & {"choices", "role"}:
                return inner
            is_outcome = key == "completion" and isinstance(inner, int | float) and 0 <= inner <= 1
            if (is_beside or key in _OF_TEXT) and not is_outcome:
                return value
        elif value and isinstance(value, dict | list):
            one = value[0] if isinstance(value, list) else value
            has_shape = isinstance(one, dict) and one.keys() & {"role", "from", "choices", "message"}
            if has_shape or is_beside or key in _OF_AN_API:
                return {"choices": value} if key == "choices" else value
    return None


def _claims(row: dict[str, Any]) -> bool:
    if _ANY_RESPONSE_KEY.isdisjoint(row):
        return False
    if request := _request(row):
        return _response(row, request is not row) is not None
    return "custom_id" in row or row.get("object") == "chat.completion"


def _split(row: dict[str, Any]) -> Iterator[tuple[dict[str, Any], list[Message], bool]]:
    """The request with each of the answers that it got, and whether that was only text."""
    request = _request(row)
    if request is None:
        raise ValueError(
            'a response without its request; put both in one record, as "request" and "response"'
        )
    response = _response(row, request is not row)
    facts = {key: value for key, value in row.items() if value is not response and value is not None}
    is_whole = request is row and chat.messages(chat.conversation(row))[-1]["role"] == "assistant"
    try:
        answers = _answers(response, row)
    except ValueError:
        if not is_whole:
            raise
        answers = [[]]  # This key is about something else.
    if is_whole and not isinstance(response, list) and not any(map(row.get, _OF_AN_API)):
        answers = [[]]  # Only an API goes on with a reply that the request began.
    for answer in answers:
        yield request | facts if request is not row else facts, answer, isinstance(response, str)


def _answers(response: Any, around: dict[str, Any]) -> list[list[Message]]:
    """`around` is what holds the response, and may say why it ended."""
    if isinstance(response, str):
        return [[{"role": "assistant", "content": response}]]
    if isinstance(response, list):
        if all(map(chat.is_message, response)):
            return [response]
        if blocks.listed(response):
            return [[{"role": "assistant", "content": response}]]
    elif not isinstance(response, dict):
        raise ValueError("the request has no response")
    elif response.get("error"):
        raise ValueError(f"the request failed: {response['error']!r:.80}")
    elif response.get("choices"):
        choices = chat.objects(response["choices"], "choices")
        if all(isinstance(choice.get("message"), dict) for choice in choices):
            return [[_reply(choice["message"], choice)] for choice in choices]
    elif response.get("candidates"):
        choices = chat.objects(response["candidates"], "candidates")
        if all(isinstance(choice.get("content"), dict) for choice in choices):
            return [[_reply(choice["content"], choice)] for choice in choices]
    elif chat.has_messages(response):
        return [chat.conversation(response)]
    elif response.keys() & {"role", "from", "content", "tool_calls"}:
        return [[_reply(response, around | response)]]
    elif inner := blocks.first(response, ("body", "message", "output")):
        return _answers(blocks.parsed(inner), around | response)
    raise ValueError(f"the response is no whole reply in a known form: {response!r:.80}")


def _reply(message: Message, around: dict[str, Any]) -> Message:
    """A reply that was cut short is no target, since it would teach the model to stop there."""
    message = message if message.get("role") or message.get("from") else message | {"role": "assistant"}
    return (
        message | {"weight": 0} if str(blocks.first(around, _REASON_KEYS)).lower() in _UNFINISHED else message
    )


def _read(part: tuple[dict[str, Any], list[Message], bool]) -> Record:
    request, answer, is_text = part
    asked = chat.conversation(request)
    if len(answer) > len(asked) and answer[0].get("content") == asked[0].get("content"):
        return chat.read(request | {"messages": answer})  # It repeats the request.
    record = chat.read(request)
    last = record["messages"][-1]
    if last["role"] == "assistant" and (is_text or not answer or _is_same(last, answer)):
        return record
    new = chat.messages(answer)
    if last["role"] == "assistant" and not last.get("tool_calls") and new[0]["role"] == "assistant":
        start = record["messages"].pop()["content"]  # The request began the reply.
        new[0]["content"] = (start or "") + (new[0]["content"] or "")
    if request.get("label") is False or request.get("kto_tag") is False:
        record = chat.read(request | {"label": None, "kto_tag": None})
        new = [message | {"weight": 0} for message in new]
    record["messages"] += new
    return record


def _is_same(last: Message, answer: list[Message]) -> bool:
    """Whether the logger has added the answer to the request's messages already."""
    first, second = (
        plain.to_episode({"messages": [m]}, "").messages[0] for m in (last, chat.messages(answer)[-1])
    )
    return all(first.get(key) == second.get(key) for key in ("content", "tool_calls"))


FORMAT = RecordFormat("request-response", _claims, _read, _split)
