"""Shows what supervised training teaches. The marks come from the segments that an update is given."""

import collections
import contextlib
import dataclasses
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from agent_rl.analysis.report.targets import MAX_EPISODES
from agent_rl.chat import Chat
from agent_rl.config import SCRATCH, Config
from agent_rl.episode import Episode
from agent_rl.errors import UsageError
from agent_rl.sampling.pages import common_prefix
from agent_rl.runs import models
from agent_rl.learning.batch import Batch
from agent_rl.runs.recorded_data import read_tallied
from agent_rl.runs.scratch import describe_scratch
from agent_rl.learning.speed import Meter
from agent_rl.methods.supervised import Supervised, has_targets, lost_thoughts
from agent_rl.rollout.environments import Environments
from agent_rl.runs.tasks import open_environments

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
    batch, segments, last = Batch([episode]), [], np.zeros(0, np.int32)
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
    distinct = {episode.task.id: episode for episode in episodes if has_targets(episode)}
    return {"episodes": [dataclasses.asdict(marked(e, chat)) for e in [*distinct.values()][:MAX_EPISODES]]}


class Preview:
    """Goes through `sft.data` in the order of its files, or through the expert's first steps."""

    def __init__(self, config: Config, stack: contextlib.ExitStack):
        if config.decides:
            raise UsageError(f"The method {config.method} learns from decisions, which have no preview.")
        self._config = config = dataclasses.replace(config, steps=1)
        envs = stack.enter_context(open_environments(config))
        self._recorded, self.tally = read_tallied(config, envs)
        if config.model.name == SCRATCH:
            described = epath.Path(stack.enter_context(tempfile.TemporaryDirectory()))
            describe_scratch(config, envs, self._recorded, described)
        else:
            described = models.description(config.model.name)
        self._chat = Chat.load(described, config.model.thinking, config.model.tool_syntax)
        self._source = Supervised(config, envs, self._chat, self._recorded)
        self.tokenized = self.taught = self.tokens = self.targets = 0
        self.lost: collections.Counter[str] = collections.Counter()
        """What tokenising left out, by a description of it."""

    def episodes(self, shown: int, counted: int) -> Iterator[Marked]:
        """The first `shown` that have targets. It goes on to count `counted` episodes of a file."""
        size = self._config.sft.batch_size
        total = min(len(self._recorded), max(shown, counted)) if self._recorded else max(shown, size)
        for step, start in enumerate(range(0, total, size), 1):
            if self._recorded:
                whole = self._recorded[start : min(start + size, total)]
            else:
                whole = [e for e in self._source.episodes(step, Meter()) if self.tally.admits(e, False)]
            for before, episode in zip(whole, self._source.with_tokens(whole, step), strict=True):
                if self._count(before, episode) and self.taught <= shown:
                    yield marked(episode, self._chat)

    def _count(self, before: Episode, episode: Episode) -> bool:
        """Returns whether the episode has targets."""
        self.tokenized += 1
        cap = f"rollout.max_tokens={self._config.rollout.max_tokens}"
        if not has_targets(episode):
            cause = episode.error if episode.failed else f"No target is within {cap}."
            self.lost[f"episodes skipped. {cause}"] += 1
            return False
        cut = len(before.turns) - len(episode.turns)
        pairs = zip(before.messages, episode.messages, strict=False)
        self.lost += collections.Counter(
            {
                f"episodes cut at {cap}": cut > 0,
                "replies lost to those cuts": cut,
                "observations cut to rollout.max_observation_chars": sum(a != b for a, b in pairs),
                "thoughts left out: the template has no place for them, or thinking is off": (
                    lost_thoughts(episode, self._chat)
                ),
            }
        )
        batch = Batch([episode])
        self.taught += 1
        self.targets += batch.length
        self.tokens += sum(len(segment.ids) for segment in batch.segments([0]))
        return True
