"""Reshapes OpenAI-style messages for templates that take fewer forms."""

import hashlib
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from agent_rl.episode import Message, Tool, ToolCall, refuse_media
from agent_rl.errors import UsageError, unknown
from agent_rl.schemas import plain_tool

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def role_of(message: Message) -> str:
    role = str(message.get("role"))
    if role not in _ROLES:
        raise unknown("message role", role, _ROLES)
    return _ROLES[role]


def text_of(message: Message) -> str:
    """A message's content, which may be missing, a text, or a list of text parts."""
    refuse_media(message)
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise UsageError(f"A message's content must be text, but one is {content!r:.80}. Convert it to a string.")


def shared_start(one: Sequence[Message], other: Sequence[Message]) -> int:
    """How many leading messages are equal."""
    differing = itertools.compress(itertools.count(), map(operator.ne, one, other))
    return next(differing, min(len(one), len(other)))


def shown_tools(tools: Sequence[Tool]) -> list[Tool]:
    """No template follows a reference, so a model sees each schema in its plain form."""
    try:
        return [plain_tool(tool) for tool in tools]
    except ValueError as error:
        raise UsageError(f"The model cannot be shown its tools, since {error}.") from None


def with_listing(messages: Sequence[Message], listing: str) -> list[Message]:
    """Puts `listing` at the end of the system message, which is made if there is none."""
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": listing}, *messages]
    return [{"role": "system", "content": f"{first['content']}\n{listing}".lstrip("\n")}, *rest]


def results_as_user(messages: Sequence[Message], keep: Callable[[Message], bool]) -> list[Message]:
    """Makes each run of tool results one user message, unless `keep(the message before the run)`."""
    shaped: list[Message] = []
    asker: Message = {}
    for message in messages:
        if message["role"] != "tool":
            asker = message
            shaped.append(message)
        elif keep(asker):
            shaped.append(message)
        elif shaped and shaped[-1] is not asker:
            shaped[-1]["content"] += "\n" + message["content"]
        else:
            shaped.append({"role": "user", "content": message["content"]})
    return shaped


def alternating(messages: Sequence[Message], system: bool, empty_reply: str) -> list[Message]:
    """User and assistant in turn, user first, after one system message if `system` allows it."""
    shaped: list[Message] = []
    for message in messages:
        last = shaped[-1]["role"] if shaped else "system"
        role = message["role"]
        if role == "system" and not (system and last == "system"):
            role = "user"
        if shaped and role == last and role in ("system", "user"):
            shaped[-1]["content"] += "\n\n" + message["content"]
            continue
        if role == "assistant" and last in ("system", "assistant"):
            shaped.append({"role": "user", "content": ""})
        if role == "user" and last == "tool":
            shaped.append({"role": "assistant", "content": empty_reply})
        shaped.append({**message, "role": role})
    return shaped


def with_texts_first(rendered: str, messages: Sequence[Message], opening: str) -> str:
    """Puts each message's text before its first call. `rendered` lacks it. Calls start with `opening`."""
    texts: list[str] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            texts += [message["content"].strip(), *[""] * (len(calls) - 1)]
        else:
            texts += [""] * message["content"].count(opening)
    head, *parts = rendered.rsplit(opening, len(texts))
    return head + "".join(text + opening + part for text, part in zip(texts, parts, strict=True))


def plain_call_id(given: str | None) -> str:
    """Mistral's templates, the ones that print ids, demand nine letters or digits."""
    if given and len(given) == 9 and given.isalnum():
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def native_call(call: ToolCall, call_id: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
