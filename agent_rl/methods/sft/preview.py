"""Shows what supervised training teaches."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator

from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.episode import Episode
from agent_rl.errors import UsageError
from agent_rl.learning.batch import make_batch
from agent_rl.methods.sft.method import Sft
from agent_rl.methods.sft.recorded import has_targets, lost_thoughts, read_tallied
from agent_rl.runs.display import Display
from agent_rl.runs.run import Run
from agent_rl.runs.setup import describe
from agent_rl.runs.targets import Marked, marked
from agent_rl.runs.tasks import open_environments


class Preview:
    """Goes through `sft.data` in the order of its files, or through the expert's first steps."""

    def __init__(self, config: Config, stack: contextlib.ExitStack):
        if config.decides:
            raise UsageError(f"The method {config.method} learns from decisions, which have no preview.")
        self._config = config = dataclasses.replace(config, method="sft", method_kwargs={}, steps=1)
        self._source = sft = Sft(config)
        sft.run = run = Run(sft, stack.enter_context(open_environments(config)), Display(), stack)
        self._recorded, self.tally = read_tallied(config, run.envs)
        sft.use(self._recorded)
        run.chat = self._chat = Chat.load(
            describe(sft, stack), config.model.thinking, config.model.tool_syntax
        )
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
                whole = [e for e in self._source.episodes(step) if self.tally.admits(e, False)]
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
        batch = make_batch([[episode]])
        self.taught += 1
        self.targets += batch.length
        self.tokens += sum(len(segment.ids) for segment in batch.segments([0]))
        return True
