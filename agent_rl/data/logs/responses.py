"""OpenAI's Responses API: a request with its response, or a list of items."""

from collections.abc import Iterable, Iterator
from typing import Any

from agent_rl.data.logs import blocks, chat, contexts
from agent_rl.data.logs.interface import Event, EventFormat, Record, RecordFormat
from agent_rl.episode import Message

_CLIENT_CALLS = {
    "local_shell_call": "action", "shell_call": "action", "computer_call": "action",
    "apply_patch_call": "operation", "tool_search_call": "arguments",
}  # fmt: skip
"""Built-in tools that the client runs, and the key of their arguments."""
_HOSTED_CALLS = {
    "web_search_call": ("action", "results"), "file_search_call": ("queries", "results"),
    "code_interpreter_call": ("code", "outputs"), "mcp_call": ("arguments", "output"),
}  # fmt: skip
"""Tools that the provider runs, and the keys of their arguments and of their result."""
_CALLS = ("function_call", "custom_tool_call", *_CLIENT_CALLS)
_RESULTS = ("tool_search_output", *(f"{kind}_output" for kind in _CALLS))
_COMPACTIONS = ("compaction", "compaction_summary", "context_compaction")
_SETTINGS = ("mcp_list_tools", "additional_tools", "compaction_trigger", "ghost_snapshot")
_OWN_TYPES = ("reasoning", *_CALLS, *_RESULTS, *_HOSTED_CALLS)
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Items:
    """Gathers items into messages. The model's items in a row are one reply."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._readable = True

    def add(self, item: dict[str, Any]) -> None:
        kind = item.get("type") or "message"
        if item.get("object") == "response":
            self.add_response(item)
        elif kind == "message":
            for message in chat.messages([item]):
                if message["role"] == "assistant":
                    self._reply(item, message)
                else:
                    self.messages.append(message)
        elif kind == "reasoning":
            self._reply(item, {"reasoning_content": blocks.thought(item)})
        elif kind in _CALLS:
            self._reply(item, {"tool_calls": [_call(item)]})
        elif kind in _RESULTS:
            self._result(item, item["tools" if kind == "tool_search_output" else "output"])
        elif kind in _HOSTED_CALLS:
            self._reply(item, {"tool_calls": [_call(item)], "weight": 0})
            self._result(item, item.get(_HOSTED_CALLS[kind][1]) or item.get("error") or f"[{kind}]")
        elif kind == "agent_message":  # From another of Codex's agents.
            self.messages.append({"role": "user", "content": blocks.text(item["content"])})
        elif kind in _COMPACTIONS:  # It is encrypted, so the replies after it lack their context.
            self.messages.append({"role": "user", "content": "[compaction]"})
            self._readable = False
        elif kind not in _SETTINGS:
            raise ValueError(f"an item has the type {kind!r:.40}, which cannot be read")

    def add_response(self, response: dict[str, Any]) -> None:
        cut = {} if response.get("status") in (None, "completed") else {"status": "incomplete"}
        for item in response["output"]:
            self.add(item | cut)

    def _reply(self, item: dict[str, Any], part: Message) -> None:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant"})
        reply = self.messages[-1]
        for key in ("content", "reasoning_content"):
            reply[key] = "\n".join(filter(None, (reply.get(key), part.get(key))))
        reply.setdefault("tool_calls", []).extend(part.get("tool_calls") or ())
        if item.get("status") == "incomplete" or not self._readable:
            reply["weight"] = 0
        elif part.get("weight") is not None and reply.get("weight") != 0:
            reply["weight"] = part["weight"]

    def _result(self, item: dict[str, Any], output: Any) -> None:
        text = "[image]" if item["type"] == "computer_call_output" else blocks.result_text(output)
        self.messages.append({"role": "tool", "tool_call_id": _call_id(item), "content": text})


def messages(items: Iterable[dict[str, Any]]) -> list[Message]:
    found = Items()
    for item in items:
        found.add(item)
    return found.messages


def _call_id(item: dict[str, Any]) -> Any:
    return item.get("call_id") or item.get("id")


def _name(item: dict[str, Any]) -> str:
    return f"{item['namespace']}.{item['name']}" if item.get("namespace") else item["name"]


def _call(item: dict[str, Any]) -> dict[str, Any]:
    kind = item["type"]
    if kind in ("function_call", "mcp_call"):
        name, arguments = _name(item), item["arguments"]
    elif kind == "custom_tool_call":
        name, arguments = _name(item), {"input": item["input"]}
    else:
        key = "actions" if item.get("actions") else _CLIENT_CALLS.get(kind) or _HOSTED_CALLS[kind][0]
        name, arguments = kind.removesuffix("_call"), item.get(key) or {}
        arguments = arguments if isinstance(arguments, dict) else {key: arguments}
    return {"id": _call_id(item), "function": {"name": name, "arguments": arguments}}


def _tools(logged: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for tool in logged:
        if tool.get("type") == "namespace":
            yield from _tools(inner | {"namespace": tool["name"]} for inner in tool["tools"])
        elif tool.get("name"):
            free_text = {"parameters": _FREE_TEXT} if tool.get("type") == "custom" else {}
            yield tool | free_text | {"type": "function", "name": _name(tool)}
        else:
            yield tool


def _is_item(value: Any) -> bool:
    return isinstance(value, dict) and not value.get("role") and value.get("type") in _OWN_TYPES


def _has_items(value: Any) -> bool:
    return isinstance(value, list) and any(map(_is_item, value))


def _exchange(record: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The request and the response, which may share one object, or each be the body of an HTTP message."""
    request, response = (
        part if isinstance(part := record.get(key), dict) else record for key in ("request", "response")
    )
    request, response = (body if isinstance(body := p.get("body"), dict) else p for p in (request, response))
    return request, response


def claims(record: dict[str, Any]) -> bool:
    if record.get("messages") is not None:
        return _has_items(record["messages"])
    request, response = _exchange(record)
    output = response.get("output")
    if isinstance(output, list) and (
        request.get("input") is not None or response.get("object") == "response"
    ):
        return any(_is_item(item) or chat.is_message(item) for item in output) and not chat.has_messages(
            record
        )
    return _has_items(request.get("input")) and not chat.has_messages(record)


def read(record: dict[str, Any]) -> Record:
    request, response = _exchange(record)
    if request.get("previous_response_id"):
        raise ValueError(
            "the request continues a response that the provider stores, so its context is missing"
        )
    given = record.get("messages") or request.get("input")
    if not given:
        raise ValueError('a response without its request; log the "input" beside it')
    items = Items()
    if instructions := request.get("instructions") or response.get("instructions") or record.get("system"):
        items.add({"role": "system", "content": instructions})
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        items.add(item)
    if isinstance(output := response.get("output"), list):
        items.add_response({"output": output, "status": response.get("object") and response.get("status")})
    elif output and given is request.get("input"):
        items.add({"role": "assistant", "content": output})
    tools = list(_tools(chat.objects(request.get("tools") or response.get("tools"), "tools")))
    return {"messages": items.messages, "tools": tools, **chat.outcome(record)}


def _read_items(events: Iterator[Event]) -> Iterator[tuple[int, Record]]:
    items, first = Items(), 0
    for count, (line, item) in enumerate(events, start=1):
        contexts.check_length(count)
        first = first or line
        is_header = count == 1 and "timestamp" in item and "type" not in item and "role" not in item
        if not (
            is_header or item.get("record_type") == "state"
        ):  # Codex's first rollouts have these among bare items.
            items.add(item)
    yield first, {"messages": contexts.prompted(items.messages)}


FORMAT = RecordFormat("responses", claims, read)
ITEMS = EventFormat(
    "responses", lambda event: _is_item(event) or event.get("record_type") == "state", _read_items
)
