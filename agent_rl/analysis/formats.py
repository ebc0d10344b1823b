"""Turns a conversation in OpenAI, Anthropic or ShareGPT form into an `Episode`.

The forms are told apart message by message, since real logs mix them.
"""

import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agent_rl.episode import Episode, Message, Task, Tool, Turn

MESSAGE_KEYS = ("messages", "conversations", "conversation", "trajectory", "traj")
_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant",
    "function_call": "assistant", "tool_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "tool_response": "tool",
}  # fmt: skip
_to_json = json.JSONEncoder(ensure_ascii=False).encode
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_TAGGED_RESULT = re.compile(r"<tool_response>(.*?)(?:</tool_response>|\Z)", re.DOTALL)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value) and not has_messages(value)


def has_messages(value: Mapping[str, Any]) -> bool:
    return any(value.get(key) is not None for key in MESSAGE_KEYS)


def to_episode(record: Any, default_id: str) -> Episode:
    """The episode in a record, or in a bare list of messages. A ValueError says why there is none."""
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict) or not has_messages(record):
        raise ValueError('not a conversation: expected an object with "messages" or "conversations"')
    if "format_version" in record and "turns" in record:
        return _own_episode(record)
    key = next(key for key in MESSAGE_KEYS if record.get(key) is not None)
    entries = _objects(record[key], key)
    if not entries:
        raise ValueError(f'"{key}" is empty')
    if record.get("system") and _role(entries[0]) != "system":
        entries = [{"role": "system", "content": record["system"]}, *entries]
    messages = _messages(entries)
    facts = {**record["metadata"], **record} if isinstance(record.get("metadata"), dict) else record
    task_id = next(
        (facts[key] for key in ("task_id", "instance_id", "id") if facts.get(key) is not None), None
    )
    success, completion = _number(facts, "success", "resolved"), _number(facts, "completion")
    if completion is None:
        completion = float(bool(success))
    reward = _number(facts, "reward", "score")
    return Episode(
        Task(default_id if task_id is None else str(task_id)),
        messages=messages,
        tools=[_tool(tool) for tool in _objects(record.get("tools") or record.get("functions"), "tools")],
        turns=[Turn() for message in messages if message["role"] == "assistant"],
        success=completion >= 1 if success is None else bool(success),
        completion=completion,
        reward=completion if reward is None else reward,
    )


def _own_episode(record: Mapping[str, Any]) -> Episode:
    try:
        episode = Episode.from_record(record)
        texts = [episode.task.id]
        for message in episode.messages:
            message["content"] = _text(message.get("content"))
            texts += [message["role"], message.get("reasoning_content") or ""]
            for call in message.get("tool_calls") or ():
                texts += [call["function"]["name"], call["function"]["arguments"]]
        for turn in episode.turns:
            texts += turn.pieces
            if not isinstance(turn.pieces, list) or not isinstance(turn.teacher_gaps, list):
                raise TypeError("a turn's pieces and teacher_gaps must be lists")
        "".join(texts)  # Raises unless all are text.
        numbers = [episode.sibling, episode.reward, episode.success, episode.completion]
        math.fsum([*numbers, *episode.metrics.values()])
    except (KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"a damaged agent_rl episode ({type(error).__name__}: {error})") from error
    if len(episode.turns) > sum(message["role"] == "assistant" for message in episode.messages):
        raise ValueError("a damaged agent_rl episode (more turns than replies)")
    return episode


def _number(facts: Mapping[str, Any], *keys: str) -> float | None:
    """The first of these values that is a number or a truth value, also if it was saved as text."""
    for key in keys:
        if key in facts:
            text = str(facts[key]).strip().lower()
            try:
                number = float({"true": "1", "false": "0"}.get(text, text))
            except ValueError:
                continue  # Such as a `completion` that holds the model's reply.
            if math.isfinite(number):
                return number
    return None


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of objects. Data sets often store one as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = json.loads(value)
    if not value:
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise ValueError(f'"{name}" must be a list of objects')
    return value


def _tool(tool: dict[str, Any]) -> Tool:
    spec = tool["function"] if isinstance(tool.get("function"), dict) else tool
    function = {
        "name": str(spec.get("name") or tool.get("type")),
        "description": spec.get("description") or "",
        "parameters": spec.get("parameters") or spec.get("input_schema") or {"type": "object"},
    }
    return {"type": "function", "function": function}


def _role(entry: Mapping[str, Any]) -> str:
    name = entry.get("role") or entry.get("from")
    role = _ROLES.get(name.strip().lower()) if isinstance(name, str) else None
    if role is None:
        raise ValueError(f"a message has the role {name!r:.40}; expected system, user, assistant or tool")
    return role


def _text(content: Any) -> str:
    """The text in a string or in content blocks. An image or a file leaves its type in brackets."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(block, dict) and "type" in block for block in content):
        return "\n".join(
            str(block.get("text") or block.get("refusal") or "")
            if block["type"] in ("text", "input_text", "output_text", "refusal")
            else f"[{block['type']}]"
            for block in content
        )
    return _to_json(content)


def _take(content: Any, *types: str) -> tuple[list[dict[str, Any]], Any]:
    """The content blocks of these types, and the rest of the content."""
    if not isinstance(content, list):
        return [], content
    taken, rest = [], []
    for block in content:
        if isinstance(block, dict) and block.get("type") in types:
            taken.append(block)
        else:
            rest.append(block)
    return taken, rest


def _function(spec: Any) -> dict[str, str]:
    """A call's name, and its arguments as text. Whatever has no name is a malformed call."""
    function = spec["function"] if isinstance(spec, dict) and isinstance(spec.get("function"), dict) else spec
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return {"name": "", "arguments": _text(spec)}
    arguments = function.get("arguments") or function.get("input") or function.get("parameters") or "{}"
    return {"name": function["name"], "arguments": _text(arguments)}


def _parse(value: Any) -> Any:
    """The value in JSON text. Anything else stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _reply(entry: Mapping[str, Any], content: Any) -> tuple[Message, list[Any]]:
    """An assistant's message without its calls, and the calls as they were logged."""
    thoughts, content = _take(content, "thinking", "redacted_thinking")
    specs, content = _take(content, "tool_use")
    specs += _objects(entry.get("tool_calls"), "tool_calls")
    if entry.get("function_call"):
        specs.append(entry["function_call"])
    text = _text(content or entry.get("refusal"))
    if not specs and (entry.get("role") or entry.get("from")) in ("function_call", "tool_call"):
        parsed = _parse(text)
        specs, text = parsed if isinstance(parsed, list) else [parsed], ""
    elif not specs and "<tool_call>" in text:
        parts = _TAGGED_CALL.split(text)
        specs, text = [_parse(call.strip()) for call in parts[1::2]], "".join(parts[::2]).strip()
    message = {"role": "assistant", "content": text}
    if thinking := [_text(block["thinking"]) for block in thoughts if block.get("thinking")]:
        message["reasoning_content"] = "\n".join(thinking)
    elif entry.get("reasoning_content"):
        message["reasoning_content"] = _text(entry["reasoning_content"])
    return message, specs


@dataclasses.dataclass
class _Conversation:
    """Gives calls this library's ids, which every chat template accepts, and pairs results with them."""

    messages: list[Message] = dataclasses.field(default_factory=list)
    turns: int = 0
    unanswered: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    """The logged id and the new id of each call that has no result yet."""

    def add_reply(self, message: Message, specs: Sequence[Any]) -> None:
        self.unanswered = []
        for index, spec in enumerate(specs):
            call = {"id": f"c{self.turns:05d}{index:03d}", "type": "function", "function": _function(spec)}
            message.setdefault("tool_calls", []).append(call)
            self.unanswered.append((spec.get("id") if isinstance(spec, dict) else None, str(call["id"])))
        self.messages.append(message)
        self.turns += 1

    def add_result(self, logged_id: Any, text: str) -> None:
        if not self.unanswered:  # It answers an action in plain text.
            self.messages.append({"role": "user", "content": text})
            return
        index = 0
        if self.unanswered[0][0] != logged_id:
            index = next((i for i, (known, _) in enumerate(self.unanswered) if known == logged_id), 0)
        _, call_id = self.unanswered.pop(index)
        at = len(self.messages)  # Templates pair results with calls by their order.
        while self.messages[at - 1]["role"] != "assistant":
            if self.messages[at - 1].get("tool_call_id", "~") < call_id:
                break
            at -= 1
        self.messages.insert(at, {"role": "tool", "tool_call_id": call_id, "content": text})


def _split(text: str, calls: int) -> list[str]:
    """ShareGPT answers parallel calls with one observation, which lists their results."""
    results = _parse(text) if calls > 1 else None
    return list(map(_text, results)) if isinstance(results, list) and len(results) == calls else [text]


def _messages(entries: Sequence[Mapping[str, Any]]) -> list[Message]:
    conversation = _Conversation()
    roles = [_role(entry) for entry in entries]
    for entry, role, next_role in zip(entries, roles, [*roles[1:], None], strict=True):
        content = entry["content"] if "content" in entry else entry.get("value")
        if role == "assistant":
            conversation.add_reply(*_reply(entry, content))
            continue
        if "content" not in entry and "value" not in entry:
            raise ValueError(f'a {role} message has no "content" or "value"')
        results, content = _take(content, "tool_result")
        for result in results:
            conversation.add_result(result.get("tool_use_id"), _text(result.get("content")))
        if results and not content:
            continue
        text = _text(content)
        if conversation.unanswered and text.lstrip().startswith("<tool_response>"):
            for tagged in _TAGGED_RESULT.findall(text):
                conversation.add_result(None, tagged.strip())
        elif role == "tool" and not results:
            may_be_joined = "from" in entry and next_role != "tool"
            for part in _split(text, len(conversation.unanswered)) if may_be_joined else [text]:
                conversation.add_result(entry.get("tool_call_id"), part)
        elif text or not results:
            conversation.messages.append({"role": "system" if role == "system" else "user", "content": text})
    return conversation.messages
