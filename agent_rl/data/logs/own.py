"""This library's own episodes."""

import math
from typing import Any

from agent_rl.data.logs import arrow, blocks
from agent_rl.data.logs.interface import RecordFormat
from agent_rl.episode import Episode


def read(record: dict[str, Any]) -> Episode:
    try:
        if record.get("messages") and arrow.is_padded(record["messages"]):
            record = arrow.without_nulls(record)
        episode = Episode.from_record(record)
        episode.metrics = arrow.without_nulls(episode.metrics)
        texts = [episode.task.id]
        for message in episode.messages:
            message["content"] = blocks.text(message.get("content"))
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


FORMAT = RecordFormat("agent-rl", lambda value: "format_version" in value and "turns" in value, read)
