"""Marks what supervised training teaches, from the segments that an update is given."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from agent_rl.analysis.report.targets import MAX_EPISODES
from agent_rl.chat import Chat
from agent_rl.episode import Episode
from agent_rl.learning.batch import make_batch
from agent_rl.sampling.pages import common_prefix

_LONG_REPEAT = 200
"""Tokens. A shorter start that a segment shares with the last is shown again."""


@dataclasses.dataclass(frozen=True)
class MarkedSegment:
    repeated: int
    """How many tokens at its start are those of the last segment, and are left out of `runs`."""
    runs: list[tuple[str, bool]]
    """Texts, each with whether its tokens are targets."""


@dataclasses.dataclass(frozen=True)
class Marked:
    """An episode as the model is trained on it."""

    task: str
    tokens: int
    targets: int
    segments: list[MarkedSegment]


def marked(episode: Episode, chat: Chat) -> Marked:
    batch, segments, last = make_batch([[episode]]), [], np.zeros(0, np.int32)
    for segment in (whole := batch.segments([0])):
        repeated = common_prefix(last, segment.ids[: segment.actions[0]])
        repeated *= repeated >= _LONG_REPEAT
        is_target = np.isin(np.arange(len(segment.ids)), segment.actions)
        pairs = zip(segment.ids[repeated:].tolist(), is_target[repeated:].tolist(), strict=True)
        runs = itertools.groupby(pairs, key=lambda pair: pair[1])
        texts = [(chat.decode([index for index, _ in run]), flag) for flag, run in runs]
        segments.append(MarkedSegment(int(repeated), texts))
        last = segment.ids
    return Marked(episode.task.id, sum(len(segment.ids) for segment in whole), batch.length, segments)


def for_report(episodes: Sequence[Episode], chat: Chat) -> dict[str, Any]:
    distinct = {episode.task.id: episode for episode in episodes if any(t.tokens for t in episode.turns)}
    return {"episodes": [dataclasses.asdict(marked(e, chat)) for e in [*distinct.values()][:MAX_EPISODES]]}
