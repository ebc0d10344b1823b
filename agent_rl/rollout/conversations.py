"""Finds the earlier chat request that a new one extends, so that its sampled ids are used again."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from agent_rl.chat import Chat
from agent_rl.chat.messages import shared_start
from agent_rl.chat.transcript import Transcript
from agent_rl.episode import Action, Message, Tool


class Conversations:
    """The transcripts of the latest `capacity` replies."""

    def __init__(self, chat: Chat, capacity: int):
        self._chat, self._capacity = chat, capacity
        self._kept: dict[bytes, Transcript] = {}
        self._latest: tuple[list[Message], list[bytes]] = [], []
        """The messages whose keys were last made, and those keys."""

    def resume(
        self, messages: Sequence[Message], tools: Sequence[Tool], template: Mapping[str, Any]
    ) -> Transcript:
        """A transcript that has reached as far into `messages` as any has. It is the caller's to change."""
        for key in reversed(self._keys(messages, tools, template)):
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
        key = self._keys(messages, tools, template)[-1]
        self._kept.pop(key, None)
        self._kept[key] = transcript
        if len(self._kept) > self._capacity:
            del self._kept[next(iter(self._kept))]

    def _keys(
        self, messages: Sequence[Message], tools: Sequence[Tool], template: Mapping[str, Any]
    ) -> list[bytes]:
        """A key for no message, and for the conversation up to each. It is blind to how calls are spelled."""
        first = hashlib.sha256(json.dumps([list(tools), dict(template)]).encode()).digest()
        earlier, keys = self._latest
        shared = shared_start(messages, earlier) if keys[:1] == [first] else 0
        keys = [first, *keys[1 : shared + 1]]
        for message in messages[shared:]:
            action = Action.from_message(message)
            calls = [(call.name, call.arguments, call.raw) for call in action.calls]
            text = json.dumps([message["role"], action.text.strip(), calls], sort_keys=True)
            keys.append(hashlib.sha256(keys[-1] + text.encode()).digest())
        self._latest = list(messages), keys
        return keys
