"""Gives a recorded episode the tokens that the student would have seen and sampled."""

import dataclasses

from agent_rl.chat import Chat
from agent_rl.config import RolloutConfig
from agent_rl.episode import Action, Episode, Message, Turn
from agent_rl.rollout import history
from agent_rl.text import shortened

MALFORMED = "it has a malformed call"
UNFINISHED = "it has a thought and nothing else"


def why_masked(reply: Message) -> str | None:
    """Why a recorded reply is context only, or None if it is a target."""
    if reply.get("weight") == 0:
        return "its weight is 0"
    action = Action.from_message(reply)
    if any(call.error or not call.name for call in action.calls):
        return MALFORMED
    return UNFINISHED if action.reasoning and not (action.text or action.calls) else None


def replies_of(episode: Episode) -> list[int]:
    """The place of each turn's reply among the messages."""
    replies = [index for index, message in enumerate(episode.messages) if message["role"] == "assistant"]
    return replies[len(replies) - len(episode.turns) :]


def tokenized(episode: Episode, chat: Chat, config: RolloutConfig, hint: str = "") -> Episode:
    """A copy with token fields, cut before the first turn that passes the token cap.

    The ids of a masked reply end its turn's `context`, and the turn has no `tokens`.
    """
    limit, replies = config.max_observation_chars, replies_of(episode)
    opening = max(0, replies[0] - len(episode.task.prefix)) if replies else len(episode.messages)
    messages = episode.messages[:opening] + [
        {**message, "content": shortened(message["content"], limit)}
        if message["role"] != "assistant"
        else message
        for message in episode.messages[opening:]
    ]
    tools, transcript, turns = episode.tools, chat.transcript(episode.tools), []
    for index, recorded in zip(replies, episode.turns, strict=True):
        window = history.window(messages[:index], opening, config.history_turns)
        shown = recorded.shown or {"messages": window, "tools": episode.tools}
        if shown["tools"] != tools:
            tools, transcript = shown["tools"], chat.transcript(shown["tools"])
        context, starts_segment = transcript.prompt(shown["messages"])
        tokens = transcript.force(messages[index])
        if len(transcript.ids) > config.max_tokens:
            messages = messages[:index]
            break
        context = chat.hinted(context, hint) if starts_segment else context
        if why_masked(messages[index]):
            context, tokens = context + tokens, []
        turns.append(
            Turn(
                recorded.reward,
                recorded.state_key,
                False,
                context,
                starts_segment,
                tokens,
                [],
                chat.pieces(tokens),
            )
        )
    return dataclasses.replace(episode, messages=messages, turns=turns, temperature=None)
