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
_JOINT = "\n</tool_response>\n<tool_response>\n"


def messages(entries: Sequence[Message]) -> list[Message]:
    """These messages in plain form."""
    logged = [one for entry in entries for one in _with_roles(entry)]
    found: list[Message] = []
    calls: list[dict[str, Any]] = []
    previous = ""
    for index, (role, entry) in enumerate(logged):
        if (content := entry.get("content")) is None:
            content = _content(entry, role)
        if role in ("system", "user", "tool"):
            is_last = "from" in entry and (index + 1 == len(logged) or logged[index + 1][0] != "tool")
            found += _observed(role, entry, content, calls, may_be_joined=is_last and previous != "tool")
        else:
            if role == "thought":
                new = replies.read(entry, [{"type": "thinking", "thinking": content}])
            else:
                new = [replies.of_calls(entry, content)] if role == "call" else replies.read(entry, content)
            if entry.get("mask") is not None and _is_masked(entry, logged):
                new = [message | {"weight": 0} for message in new]
            goes_on = previous == "thought" or (role == "call" and previous in ("assistant", "call"))
            if goes_on and found[-1]["role"] == "assistant":
                new[0] = joined_replies([found.pop(), new[0]])
            found += new
            calls = new[-1].get("tool_calls") or []
            if calls and calls[0].get("result") is not None:
                if index + 1 == len(logged) or logged[index + 1][0] != "tool":
                    found += [
                        {
                            "role": "tool",
                            "tool_call_id": c["id"],
                            "content": blocks.result_text(c.get("result")),
                        }
                        for c in calls
                    ]
        previous = role
    return found


def _with_roles(entry: Message) -> list[tuple[str, Message]]:
    """The messages that an entry stands for, each with the meaning of its role."""
    name = entry.get("role") or entry.get("from")
    if isinstance(name, str):
        role = _ROLES.get(name) or _ROLES.get(name.strip().lower().replace("-", "_"))
        if role == "assistant" and entry.get("channel"):  # Harmony, the form of gpt-oss.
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
    keys = (*replies.CONTENT_KEYS, "output", "result") if role == "tool" else replies.CONTENT_KEYS
    content = blocks.first(entry, (*keys, "system_prompt") if role == "system" else keys)
    if content is None and role in ("system", "user", "tool") and not entry.keys() & keys:
        raise ValueError(f'a {role} message has no "content" or "value"')
    if isinstance(content, list) and content is entry.get("parts"):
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
        found = [replies.result(part) for part in parts if blocks.kind(part) == "result"]
        if found:
            rest = blocks.joined([part for part in parts if blocks.kind(part) != "result"])
            return [*found, {"role": "user", "content": rest}] if rest else found
    if role == "system" or (role == "user" and not entry.get("tool_call_id")):
        return [{"role": role, "content": blocks.text(content)}]
    text = blocks.result_text(content)
    if not text and isinstance(entry.get("error"), str | dict):
        text = blocks.result_text(entry["error"])
    if may_be_joined and len(calls) > 1:  # ShareGPT answers parallel calls with one observation.
        results = (
            text.split(_JOINT) if _JOINT in text and "<tool_response>" != text[:15] else blocks.parsed(text)
        )
        if isinstance(results, list) and len(results) == len(calls):
            return [{"role": "tool", "content": blocks.result_text(result)} for result in results]
    if (call_id := blocks.first(entry, replies.ID_KEYS)) is None:
        named = entry.get("tool_call_ids") or [entry.get("id")]  # An `id` may also be the message's own.
        call_id = next((call["id"] for call in calls if call["id"] in named), None)
    name = blocks.first(entry, ("name", "tool_name", "toolName"))
    return [{"role": "tool", "tool_call_id": call_id, "name": name, "content": text}]
