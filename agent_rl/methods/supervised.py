"""Lessons from recorded episodes: those of a file, or the environment's expert."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from agent_rl import seeds
from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.episode import End, Episode
from agent_rl.errors import UsageError
from agent_rl.learning.batch import Batch
from agent_rl.learning.speed import Meter
from agent_rl.learning.update import Weights
from agent_rl.methods import hints
from agent_rl.methods.skill_sd import builtin
from agent_rl.methods.skill_sd.skill import Skill
from agent_rl.rollout.environments import Environments
from agent_rl.rollout.policies import ExpertPolicy, Job
from agent_rl.rollout.recorded import replies_of, tokenized
from agent_rl.runs.learner import Lesson
from agent_rl.runs.recorded_data import Tally
from agent_rl.runs.tasks import Stream
from agent_rl.text import printable

_BATCHES_TRIED = 16
_ERROR_FREE_ROUNDS = 8
_log = logging.getLogger(__name__)


def has_targets(episode: Episode) -> bool:
    return not episode.failed and any(turn.tokens for turn in episode.turns)


def lost_thoughts(episode: Episode, chat: Chat) -> int:
    """How many targets of a tokenised episode have reasoning for which the template has no place."""
    pairs = zip(replies_of(episode), episode.turns, strict=True)
    thoughtful = [turn for at, turn in pairs if episode.messages[at].get("reasoning_content")]
    return sum(not chat.transcript().reply(turn.tokens).reasoning for turn in thoughtful if turn.tokens)


class Supervised:
    """The likelihood of each recorded action. The episodes of the first `skipped` steps are passed over."""

    snapshots = ()

    def __init__(
        self, config: Config, envs: Environments, chat: Chat, recorded: Sequence[Episode], skipped: int = 0
    ):
        self._config, self._envs, self._chat, self._skipped = config, envs, chat, skipped
        seed = seeds.derive(config.seed, "supervised")
        self._recorded = Stream(recorded, seed, config.env.shuffle) if recorded else None
        self._tasks = Stream(envs.tasks["train"], seed, config.env.shuffle)
        self._row: dict[str, Any] = {}
        self._warned: set[str] = set()

    def lesson(self, step: int, meter: Meter) -> Lesson:
        """A step's episodes. If none of them fits the token cap, a later step's stand in."""
        for ahead in range(_BATCHES_TRIED):
            whole = self.episodes(self._skipped + step + ahead, meter)
            episodes = self.with_tokens(whole, self._skipped + step + ahead)
            self._warn(whole, episodes)
            if counted := [index for index, episode in enumerate(episodes) if has_targets(episode)]:
                break
        else:
            if errors := [episode.error for episode in episodes if episode.failed]:
                raise UsageError(f"No recorded episode of step {step} can be taught. {errors[0]}")
            if any(episode.turns for episode in episodes) and not self._recorded:
                raise UsageError(f"Every reply of the expert in step {step} is masked. See agent-rl preview.")
            raise UsageError(
                f"No recorded episode of step {step} has a reply within rollout.max_tokens="
                f"{self._config.rollout.max_tokens}. Raise that."
            )
        cut = sum(len(a.turns) < len(b.turns) and not a.failed for a, b in zip(episodes, whole, strict=True))
        self._row = {"episodes": len(counted), "failed": sum(e.failed for e in episodes), "cut_episodes": cut}
        return Lesson(Batch(episodes), Weights(likelihood=1.0), 1.0, counted, counted)

    def review(self, lesson: Lesson, before: np.ndarray, step: int) -> dict[str, Any]:
        return self._row

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """The step says where in the data a run is."""

    def episodes(self, step: int, meter: Meter) -> list[Episode]:
        """A step's episodes as they were recorded."""
        if self._recorded:
            return [self._recorded[position] for position in self._positions(step - 1)]
        with meter.timing("environments"):
            return self._error_free(step) if self._config.sft.error_free else self._demonstrations(step - 1)

    def with_tokens(self, whole: Sequence[Episode], step: int) -> list[Episode]:
        """An episode that the model's template refuses has failed."""
        config, episodes = self._config, []
        draws = seeds.generator(config.seed, "skill share", step).random(len(whole))
        for episode, draw in zip(whole, draws, strict=True):
            skill = self._skill(episode) if draw < config.sft.skill_share else ""
            try:
                episodes.append(tokenized(episode, self._chat, config.rollout, skill))
            except UsageError as error:
                episodes.append(
                    dataclasses.replace(episode, turns=[], end=End.POLICY_ERROR, error=str(error))
                )
        return episodes

    def _warn(self, whole: Sequence[Episode], episodes: Sequence[Episode]) -> None:
        """A file's masked replies were counted when it was read, and the expert's are counted here."""
        tally = Tally()
        for before, episode in zip(whole, episodes, strict=True):
            if episode.failed and not before.failed and self._first_time("refused"):
                _log.warning("Skipped the episode %r. %s", episode.task.id, printable(str(episode.error)))
            if lost_thoughts(episode, self._chat) and self._first_time("thoughts"):
                cause = "the chat template has no place for it, or thinking is off"
                _log.warning("The reasoning in %r is not taught: %s.", episode.task.id, cause)
            if not self._recorded:
                tally.admits(before, error_free=False)
        if tally.masked and self._first_time("masked"):
            tally.warn_of_masks()

    def _first_time(self, kind: str) -> bool:
        new = kind not in self._warned
        self._warned.add(kind)
        return new

    def _positions(self, batch: int) -> range:
        return range(batch * self._config.sft.batch_size, (batch + 1) * self._config.sft.batch_size)

    def _demonstrations(self, batch: int) -> list[Episode]:
        jobs = [Job(self._tasks[position], group=position) for position in self._positions(batch)]
        return self._envs.play(jobs, ExpertPolicy())

    def _error_free(self, step: int) -> list[Episode]:
        """Each step has its own stretch of tasks, and plays as much of it as fills a batch."""
        batches = range((step - 1) * _ERROR_FREE_ROUNDS, step * _ERROR_FREE_ROUNDS)
        played = (episode for batch in batches for episode in self._demonstrations(batch))
        found = list(itertools.islice(filter(builtin.is_error_free, played), self._config.sft.batch_size))
        if not found:
            raise UsageError(f"The expert met an error in every task of step {step}. Unset sft.error_free.")
        return found

    def _skill(self, episode: Episode) -> str:
        fields = builtin.write(episode, arguments=self._config.skills.per == "task")
        return hints.fitted(Skill.from_fields("", fields).text, self._chat, self._config)
