"""Lessons from recorded episodes: those of a file, or the environment's expert."""

import dataclasses
import itertools
import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from agent_rl import seeds
from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.episode import Episode
from agent_rl.errors import UsageError
from agent_rl.rollout.policies import ExpertPolicy, Job
from agent_rl.rollout.recorded import tokenized
from agent_rl.skills import builtin
from agent_rl.skills.skill import Skill
from agent_rl.text import storable
from agent_rl.training import datasets, hints
from agent_rl.training.batch import Batch
from agent_rl.training.learner import Lesson
from agent_rl.training.speed import Meter
from agent_rl.training.update import Weights
from agent_rl.training.world import Stream, World

MAX_EPISODES = 1_000_000
_NAMED_FAULTS = 5
_BATCHES_TRIED = 16
_ERROR_FREE_ROUNDS = 8


def read_recorded(config: Config, world: World) -> list[Episode]:
    """The episodes of `sft.data`. Without that there are none, and the environment must have an expert."""
    if config.method != "sft" and not config.warm_start.steps:
        return []
    if not config.sft.data:
        if config.steps and not world.arena.has_expert():
            raise UsageError(
                "The method sft needs episodes, and the environment has no expert() method. Name a file in "
                "sft.data, such as one from agent-rl collect."
            )
        return []
    faults: list[str] = []
    read = list(itertools.islice(datasets.read(config.sft.data, faults.append), MAX_EPISODES + 1))
    if len(read) > MAX_EPISODES:
        raise UsageError(f"{config.sft.data} has more than {MAX_EPISODES:,} episodes. Use a part of it.")
    if faults:
        named = "; ".join(faults[:_NAMED_FAULTS])
        logging.getLogger(__name__).warning("Skipped %d bad lines of sft.data: %s", len(faults), named)
    held_out = {(task.id, str(task.data)) for split in ("validation", "test") for task in world.tasks[split]}
    if seen := next((e.task for e in read if (e.task.id, str(e.task.data)) in held_out), None):
        raise UsageError(
            f"{config.sft.data} holds the held-out task {seen.id!r}. Train on training tasks only."
        )
    episodes = [episode for episode in map(_learnable, read) if episode.turns and not episode.failed]
    if not episodes:
        raise UsageError(f"{config.sft.data} has no episode with an assistant's reply to learn from.")
    if config.sft.error_free and not (episodes := list(filter(builtin.is_error_free, episodes))):
        raise UsageError(f"Every episode of {config.sft.data} has an error. Unset sft.error_free.")
    return episodes


def _learnable(episode: Episode) -> Episode:
    """Mends two things that real logs have and that no template or tokenizer takes."""
    replies = sum(message["role"] == "assistant" for message in episode.messages)
    if episode.turns and len(episode.turns) == replies and episode.messages[0]["role"] == "assistant":
        episode = dataclasses.replace(episode, turns=episode.turns[1:])  # A greeting answers nothing.
    text = json.dumps([episode.messages, episode.tools], ensure_ascii=False)
    if text != (mended := storable(text)):  # A log cut by characters can hold half of a surrogate pair.
        messages, tools = json.loads(mended)
        episode = dataclasses.replace(episode, messages=messages, tools=tools)
    return episode


class Supervised:
    """The likelihood of each recorded action. The episodes of the first `skipped` steps are passed over."""

    snapshots = ()

    def __init__(
        self, config: Config, world: World, chat: Chat, recorded: Sequence[Episode], skipped: int = 0
    ):
        self._config, self._world, self._chat, self._skipped = config, world, chat, skipped
        seed = seeds.derive(config.seed, "supervised")
        self._recorded = Stream(recorded, seed, config.env.shuffle) if recorded else None
        self._tasks = Stream(world.tasks["train"], seed, config.env.shuffle)
        self._row: dict[str, Any] = {}

    def lesson(self, step: int, meter: Meter) -> Lesson:
        """A step's episodes. If none of them fits the token cap, a later step's stand in."""
        for ahead in range(_BATCHES_TRIED):
            whole, episodes = self._batch(self._skipped + step + ahead, meter)
            if counted := [index for index, e in enumerate(episodes) if e.turns and not e.failed]:
                break
        else:
            raise UsageError(
                f"No recorded episode of step {step} has a reply within rollout.max_tokens="
                f"{self._config.rollout.max_tokens}. Raise that."
            )
        cut = sum(len(a.turns) < len(b.turns) for a, b in zip(episodes, whole, strict=True))
        self._row = {"episodes": len(counted), "failed": sum(e.failed for e in whole), "cut_episodes": cut}
        return Lesson(Batch(episodes), Weights(likelihood=1.0), 1.0, counted, counted)

    def review(self, lesson: Lesson, before: np.ndarray, step: int) -> dict[str, Any]:
        return self._row

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """The step says where in the data a run is."""

    def _batch(self, step: int, meter: Meter) -> tuple[list[Episode], list[Episode]]:
        """A step's episodes as they were recorded, and with their tokens."""
        config = self._config
        if self._recorded:
            whole = [self._recorded[position] for position in self._positions(step - 1)]
        else:
            with meter.timing("environments"):
                whole = self._error_free(step) if config.sft.error_free else self._demonstrations(step - 1)
        with_skill = (
            seeds.generator(config.seed, "skill share", step).random(len(whole)) < config.sft.skill_share
        )
        return whole, [
            tokenized(episode, self._chat, config.rollout, self._skill(episode) if hinted else "")
            for episode, hinted in zip(whole, with_skill, strict=True)
        ]

    def _positions(self, batch: int) -> range:
        return range(batch * self._config.sft.batch_size, (batch + 1) * self._config.sft.batch_size)

    def _demonstrations(self, batch: int) -> list[Episode]:
        jobs = [Job(self._tasks[position], group=position) for position in self._positions(batch)]
        return self._world.arena.play(jobs, ExpertPolicy())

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
