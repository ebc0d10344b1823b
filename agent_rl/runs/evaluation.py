"""Plays held-out tasks for the loop."""

from collections.abc import Callable, Sequence
from typing import Any

from agent_rl.data.runs import Row
from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.episode import Episode
from agent_rl.model import Model
from agent_rl.rollout.policies import Job
from agent_rl.runs.store.checkpoints import CheckpointId
from agent_rl.runs import actor
from agent_rl.rollout.environments import Environments

Result = tuple[list[Row], list[tuple[float, Episode]]]
"""A row for each temperature, and each episode with its temperature."""


def summarized(envs: Environments, jobs: Sequence[Job], episodes: Sequence[Episode]) -> Result:
    played = [(job.temperature, episode) for job, episode in zip(jobs, episodes, strict=True)]
    rows = [
        {"temperature": temperature, **envs.summarize([e for t, e in played if t == temperature])}
        for temperature in dict.fromkeys(job.temperature for job in jobs)
    ]
    return rows, played


class Evaluator:
    """For a student that writes its own actions."""

    ranks = ("success", "reward")
    """What checkpoints are ranked by."""

    def __init__(self, config: Config, envs: Environments, chat: Chat):
        self._config, self._envs, self._chat = config, envs, chat

    def baselines(self) -> dict[str, Callable[[str, Sequence[float]], Result]]:
        """Who else is tested before training, by stage."""
        return {}

    def evaluate(self, model: Model, mark: CheckpointId, split: str, temperatures: Sequence[float]) -> Result:
        envs = self._envs
        jobs = actor.evaluation_jobs(envs.tasks[split], temperatures, self._config)
        return summarized(envs, jobs, actor.play(envs, jobs, model, self._chat, self._config))

    def fitted(self, model: Model, mark: CheckpointId) -> dict[str, Any]:
        """What is fitted on validation tasks, and stored with the checkpoint."""
        return {}
