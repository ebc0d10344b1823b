"""The jobs of an evaluation, and its rows."""

from collections.abc import Sequence

from agent_rl import seeds
from agent_rl.config import Config
from agent_rl.cutoffs import Cutoffs
from agent_rl.data.runs import Row
from agent_rl.episode import Episode, Task
from agent_rl.rollout.environments import Environments
from agent_rl.rollout.policies import Job

Result = tuple[list[Row], list[tuple[float, Episode]]]
"""A row for each temperature, and each episode with its temperature."""


def summarized(envs: Environments, jobs: Sequence[Job], episodes: Sequence[Episode]) -> Result:
    played = [(job.temperature, episode) for job, episode in zip(jobs, episodes, strict=True)]
    rows = [
        {"temperature": temperature, **envs.summarize([e for t, e in played if t == temperature])}
        for temperature in dict.fromkeys(job.temperature for job in jobs)
    ]
    return rows, played


def evaluation_jobs(tasks: Sequence[Task], temperatures: Sequence[float], config: Config) -> list[Job]:
    """Every stage and every arm of one seed draws the same random numbers, which pairs their results."""
    cutoffs = Cutoffs(config.eval.top_k, config.eval.top_p, config.eval.min_p)
    return [
        Job(task, n, seeds.derive(config.seed, "evaluation", task.id, n), temperature, group, cutoffs=cutoffs)
        for group, task in enumerate(tasks)
        for temperature in dict.fromkeys(temperatures)
        for n in range(config.eval.samples if temperature else 1)
    ]
