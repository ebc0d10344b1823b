"""Gives a recorded episode the tokens that the student would have seen and sampled."""

import dataclasses

from agent_rl.chat import Chat
from agent_rl.config import RolloutConfig
from agent_rl.episode import Episode, Turn
from agent_rl.rollout import history
from agent_rl.text import shortened


def tokenized(episode: Episode, chat: Chat, config: RolloutConfig, hint: str = "") -> Episode:
    """A copy with token fields, cut before the first turn that passes the token cap."""
    limit = config.max_observation_chars
    replies = [index for index, message in enumerate(episode.messages) if message["role"] == "assistant"]
    replies = replies[len(replies) - len(episode.turns) :]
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
    return dataclasses.replace(episode, messages=messages, turns=turns)
