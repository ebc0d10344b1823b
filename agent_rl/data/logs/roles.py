"""Reads each message of a chat by the meaning of its role."""

from collections.abc import Sequence
from typing import Any

from agent_rl.data.logs import blocks, replies
from agent_rl.data.logs.pairing import joined_replies
from agent_rl.episode import Message

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "ai", "bot", "agent"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call", "tool_calls", "tool_use"), "call"),
    **dict.fromkeys(("reasoning", "thinking", "thought"), "thought"),
    **dict.fromkeys(("tool", "function", "observation", "observations", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "toolresult", "tool_output"), "tool"),
    **dict.fromkeys(("function_response", "function_result"), "tool"),
}
_PAIRS = ({"human", "assistant"}, {"user", "assistant"}, {"human", "gpt"}, {"user", "bot"})
_CHANNELS = ("analysis", "commentary", "final")
_JOINT = "\n</tool_response>\n<tool_response>\n"


def messages(entries: Sequence[Message]) -> list[Message]:
    """These messages in plain form."""
    logged: list[tuple[str, Message]] = []
    for entry in entries:
        role = _ROLES.get(str(entry.get("role") or entry.get("from")))
        if role and "channel" not in entry:
            logged.append((role, entry))
        else:
            logged += _with_roles(entry)
    roles = ["", *[role for role, _ in logged], ""]
    found: list[Message] = []
    calls: list[dict[str, Any]] = []
    for previous, (role, entry), following in zip(roles, logged, roles[2:], strict=False):
        if (content := entry.get("content")) is None:
            content = _content(entry, role)
        if role in ("system", "user", "tool"):
            may_be_joined = len(calls) > 1 and "from" in entry and "tool" not in (previous, following)
            if isinstance(content, str) and len(entry) - ("tool_call_id" in entry) == 2 and not may_be_joined:
                call_id = entry.get("tool_call_id")  # Most messages need no more than this.
                found.append(
                    {"role": "tool" if call_id else role, "tool_call_id": call_id, "content": content}
                )
            else:
                found += _observed(role, entry, content, calls, may_be_joined)
            continue
        if role == "thought":
            content = [{"type": "thinking", "thinking": content}]
        new = [replies.of_calls(entry, content)] if role == "call" else replies.read(entry, content)
        if entry.get("mask") is not None and _is_masked(entry, logged):
            new = [message | {"weight": 0} for message in new]
        goes_on = previous == "thought" or (role == "call" and previous in ("assistant", "call"))
        if goes_on and found[-1]["role"] == "assistant":
            new[0] = joined_replies([found.pop(), new[0]])
        found += new
        calls = new[-1].get("tool_calls") or []
        for call in calls if following != "tool" else ():
            if call.get("result") is not None:
                text = blocks.result_text(call["result"])
                found.append({"role": "tool", "tool_call_id": call["id"], "content": text})
    return found


def _with_roles(entry: Message) -> list[tuple[str, Message]]:
    """The messages that an entry stands for, each with the meaning of its role."""
    name = entry.get("role") or entry.get("from")
    if isinstance(name, str):
        role = _ROLES.get(name) or _ROLES.get(name.strip().lower().replace("-", "_"))
        if role == "assistant" and entry.get("channel") in _CHANNELS:  # Harmony, the form of gpt-oss.
            if (tool := entry.get("recipient")) and tool != "all":
                call = {"name": tool.removeprefix("functions."), "arguments": blocks.text(entry["content"])}
                return [("call", {**entry, "content": call})]
            return [("thought" if entry["channel"] == "analysis" else role, entry)]
        if role:
            return [(role, entry)]
    elif isinstance(inner := entry.get("message"), dict):
        return _with_roles(inner)
    elif isinstance(choices := entry.get("choices"), list) and len(choices) == 1:
        return _with_roles(choices[0])
    elif entry.keys() in _PAIRS:  # ms-swift's form of ShareGPT.
        return sorted(((_ROLES[key], {"content": entry[key]}) for key in entry), reverse=True)
    raise ValueError(f"a message has the role {name!r:.40}; expected system, user, assistant or tool")


def _content(entry: Message, role: str) -> Any:
    if isinstance(value := entry.get("value"), str):
        return value
    keys = (*replies.CONTENT_KEYS, "output", "result") if role == "tool" else replies.CONTENT_KEYS
    content = blocks.first(entry, (*keys, "system_prompt") if role == "system" else keys)
    if content is None and role in ("system", "user", "tool") and not entry.keys() & keys:
        raise ValueError(f'a {role} message has no "content" or "value"')
    if content is entry.get("parts") and isinstance(content, list):
        return [{"text": part} if isinstance(part, str) else part for part in content]
    return content


def _is_masked(reply: Message, logged: list[tuple[str, Message]]) -> bool:
    """Data sets mean opposite things by `mask`. The user's message shows which value marks no target."""
    asked = next((entry.get("mask") for role, entry in logged if role == "user"), None)
    if asked is None and reply["mask"]:
        raise ValueError('a reply has a "mask", which may mean either; give it a "weight" of 0 or 1')
    return asked is not None and reply["mask"] == asked


def _observed(
    role: str, entry: Message, content: Any, calls: list[dict[str, Any]], may_be_joined: bool
) -> list[Message]:
    """A message that is not the assistant's, and the results in it. `calls` are those of the last reply."""
    if entry.get("tool_calls") and role != "tool":
        raise ValueError(f"a {role} message makes calls")
    found: list[Message] = []
    if isinstance(content, list) and (parts := blocks.listed(content)):
        rest = []
        for part in parts:
            if blocks.kind(part) == "result":
                found.append(replies.result(part))
            else:
                rest.append(part)
        if found:
            text = blocks.joined(rest) if rest else ""
            return [*found, {"role": "user", "content": text}] if text else found
    if role == "system" or (role == "user" and not entry.get("tool_call_id")):
        return [{"role": role, "content": blocks.text(content)}]
    text = blocks.result_text(content)
    if not text and isinstance(entry.get("error"), str | dict):
        text = blocks.result_text(entry["error"])
    if may_be_joined:  # ShareGPT answers parallel calls with one observation.
        is_abutted = _JOINT in text and not text.startswith("<tool_response>")
        results = text.split(_JOINT) if is_abutted else blocks.parsed(text)
        if isinstance(results, list) and len(results) == len(calls):
            return [{"role": "tool", "content": blocks.result_text(result)} for result in results]
    if (call_id := blocks.first(entry, replies.ID_KEYS)) is None:
        named = entry.get("tool_call_ids") or [entry.get("id")]  # An `id` may also be the message's own.
        call_id = next((call["id"] for call in calls if call["id"] in named), None)
    name = blocks.first(entry, ("name", "tool_name", "toolName"))
    return [{"role": "tool", "tool_call_id": call_id, "name": name, "content": text}]
