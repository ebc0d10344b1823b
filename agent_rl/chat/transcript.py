"""One episode's tokens. Sampled ids are kept as they are, and the template supplies what lies between."""

import copy
import dataclasses
import re
from array import array
from collections.abc import Sequence

from agent_rl.chat.codec import Codec
from agent_rl.chat.messages import shared_start, shown_tools, text_of
from agent_rl.chat.rendering import Rendering
from agent_rl.chat.template import Template
from agent_rl.episode import Action, Message, Tool


def pack(ids: Sequence[int]) -> "array[int]":
    """Ids in one block of memory, which is copied, compared and read by NumPy without a look at each."""
    return array("I", ids)


@dataclasses.dataclass(frozen=True)
class _Reply:
    ids: list[int]
    message: Message
    thought: bool
    """Whether the ids hold a thought, even an empty one."""


class Transcript:
    """Call `prompt`, then `reply` or `force`, for each turn. A second reply replaces the first."""

    def __init__(self, template: Template, codec: Codec, stop_ids: Sequence[int], tools: Sequence[Tool]):
        self._template, self._codec, self._stop_ids = template, codec, stop_ids
        self._tools = shown_tools(tools)
        self._syntax = template.syntax(self._tools)
        # What follows is replaced and never changed, so a shallow copy of a transcript goes its own way.
        self._messages: list[Message] = []
        self._rendering = Rendering(template, template.listed(self._tools))
        self._parts: dict[str, list[int]] = {}
        self._context = pack(())
        self._reply: _Reply | None = None

    @property
    def ids(self) -> list[int]:
        """The current segment: its contexts and replies so far."""
        return self.packed_ids.tolist()

    @property
    def packed_ids(self) -> "array[int]":
        return self._context + pack(self._reply.ids if self._reply else ())

    def prompt(self, messages: Sequence[Message], limit: int | None = None) -> tuple[list[int], bool]:
        """The ids to feed for this history, and whether they start a segment or follow the last reply.

        Ids that are more than `limit` may be incomplete, and only show that the history does not fit.
        """
        kept = shared_start(messages, self._messages)
        new = messages[kept:]
        rendering = self._rendering.changed(kept, [self._template.shape(one, self._syntax) for one in new])
        ids = appended = self._appended(new, rendering.text, limit) if kept == len(self._messages) else None
        if ids is None:
            marker = self._template.ends[0]
            ids, self._parts = self._codec.encode_parts(rendering.text, marker, self._parts, limit)
        self._context = pack(ids) if appended is None else self.packed_ids + pack(ids)
        # A copy, so that a caller who edits old messages in place gets a new segment.
        self._messages = self._messages[:kept] + copy.deepcopy(list(new))
        self._rendering, self._reply = rendering, None
        return ids, appended is None

    def reply(self, ids: Sequence[int], stop_strings: Sequence[str] = ()) -> Action:
        """Records sampled ids and parses them, up to the first stop string."""
        ids = list(map(int, ids))
        text = self._codec.decode(ids[:-1] if ids and ids[-1] in self._stop_ids else ids)
        text = text[: min((text.index(stop) for stop in stop_strings if stop and stop in text), default=None)]
        reasoning, text = self._template.split_thought(text, self._rendering.text)
        text, calls = self._syntax.parse(text) if self._tools else (text.strip(), ())
        action = Action(text, calls, reasoning or "")
        self._reply = _Reply(ids, action.to_message(0), reasoning is not None)
        return action

    def force(self, message: Message) -> list[int]:
        """Records an assistant message, and returns the ids that the model would have to sample for it."""
        prompt = self._rendering.text
        text, end = self._template.reply(message, self._tools, prompt)
        ids = [*self._codec.encode_continuation(text), self._codec.controls[end]]
        self._reply = _Reply(ids, message, self._template.split_thought(text, prompt)[0] is not None)
        return list(ids)

    def _appended(self, new: Sequence[Message], text: str, limit: int | None) -> list[int] | None:
        """The ids between the last reply and the next, or None if `text` does not continue the segment."""
        reply, before = self._reply, self._rendering.text
        if not (reply and self._messages and new):
            return None
        if not _same_reply(new[0], reply.message) or not text.startswith(before):
            return None
        if any(message["role"] == "assistant" for message in new[1:2]):
            return None  # Some templates join it to the reply, with no end marker between them.
        # The template's spelling of the reply is skipped: the sampled ids stand in its place. It is
        # escaped, so the first end marker is the template's own.
        spelled, end, rest = self._template.split_end(text[len(before) :])
        if not end or reply.thought != self._template.thoughts.held_by(spelled):
            return None
        syntax, controls = self._syntax, self._codec.controls
        last = reply.ids[-1] if reply.ids else -1
        ended = last in (controls[end], controls.get(syntax.ends_turn))
        if not ended and last in map(controls.get, self._template.ends):
            return None  # It closed its turn where results follow in it, or the other way round.
        if syntax.call_id:
            rest = _renamed(rest, *map(syntax.call_id.findall, (spelled, self._codec.decode(reply.ids))))
        # With the marker in front, the rest is split as it would be in the whole text.
        ids = self._codec.encode_within(end + rest, limit)
        return ids[1:] if ended else ids


def _renamed(results: str, ours: Sequence[str], sampled: Sequence[str]) -> str:
    """`results` with the ids that the model gave its calls."""
    names = dict(zip(ours, sampled, strict=True)) if len(ours) == len(sampled) else {}
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), results)


def _same_reply(one: Message, other: Message) -> bool:
    first, second = (Action.from_message({**m, "content": text_of(m).strip()}) for m in (one, other))
    return one["role"] == "assistant" and first == second
