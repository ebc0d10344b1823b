"""Finds the earlier chat request that a new one extends, so that its sampled ids are used again."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from agent_rl.chat import Chat
from agent_rl.chat.transcript import Transcript
from agent_rl.episode import Action, Message, Tool


class Conversations:
    """The transcripts of the latest `capacity` replies."""

    def __init__(self, chat: Chat, capacity: int):
        self._chat, self._capacity = chat, capacity
        self._kept: dict[bytes, Transcript] = {}

    def resume(
        self, messages: Sequence[Message], tools: Sequence[Tool], template: Mapping[str, Any]
    ) -> Transcript:
        """A transcript that has reached as far into `messages` as any has. It is the caller's to change."""
        for key in reversed(_keys(messages, tools, template)):
            if key in self._kept:
                return copy.copy(self._kept[key])
        return self._chat.varied(template).transcript(tools)

    def keep(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        template: Mapping[str, Any],
        transcript: Transcript,
    ) -> None:
        """`messages` end with the transcript's reply."""
        key = _keys(messages, tools, template)[-1]
        self._kept.pop(key, None)
        self._kept[key] = transcript
        if len(self._kept) > self._capacity:
            del self._kept[next(iter(self._kept))]


def _keys(messages: Sequence[Message], tools: Sequence[Tool], template: Mapping[str, Any]) -> list[bytes]:
    """A key for the conversation up to each reply. It is blind to how a client spells calls."""
    digest, keys = hashlib.sha256(json.dumps([list(tools), dict(template)]).encode()), []
    for message in messages:
        action = Action.from_message(message)
        calls = [(call.name, call.arguments, call.raw) for call in action.calls]
        digest.update(json.dumps([message["role"], action.text.strip(), calls], sort_keys=True).encode())
        if message["role"] == "assistant":
            keys.append(digest.digest())
    return keys
