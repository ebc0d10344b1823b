"""The messages of an episode, and the part of them that an agent is shown."""

import itertools
from collections.abc import Sequence

from agent_rl.episode import Message
from agent_rl.text import shortened


def answers(reply: Message, observation: str | Sequence[str], done: bool, limit: int | None) -> list[Message]:
    """The messages that carry an observation: one for each of the reply's calls, or else a user's."""
    texts = [
        shortened(text, limit) for text in ([observation] if isinstance(observation, str) else observation)
    ]
    calls = reply.get("tool_calls")
    if not calls:
        return [] if done and not texts[0] else [{"role": "user", "content": texts[0]}]
    texts += [""] * (len(calls) - len(texts))
    return [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": text}
        for call, text in zip(calls, texts, strict=True)
    ]


def window(messages: Sequence[Message], opening: int, turns: int | None) -> list[Message]:
    """The first `opening` messages and the latest `turns` replies with their observations."""
    if turns is None:
        return list(messages)
    replies = (at for at in reversed(range(opening, len(messages))) if messages[at]["role"] == "assistant")
    latest = list(itertools.islice(replies, turns + 1))
    return list(messages) if len(latest) <= turns else [*messages[:opening], *messages[latest[-2] :]]
