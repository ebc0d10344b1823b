"""A local model that plays episodes."""

import contextlib
from collections.abc import Iterator, Sequence

import jax

from agent_rl import seeds
from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.cutoffs import Cutoffs
from agent_rl.episode import Episode, Task
from agent_rl.model import Model
from agent_rl.rollout.environments import Environments
from agent_rl.rollout.policies import Job, ModelPolicy
from agent_rl.rollout.scheduler import Clock
from agent_rl.sampling import Engine
from agent_rl.sampling.weights import host_mesh
from agent_rl.learning.speed import Meter


def make_sampler(model: Model, chat: Chat, config: Config, hinted: bool = False) -> Engine:
    rollout = config.rollout
    max_tokens = rollout.max_tokens + (config.teacher.max_hint_tokens if hinted else 0)
    mesh, dtype = host_mesh(model.mesh), model.dtype
    return Engine(
        model.architecture, mesh, dtype, chat.stop_ids, max_tokens, rollout.concurrency, rollout.cache_tokens
    )


def play(
    envs: Environments,
    jobs: Sequence[Job],
    model: Model,
    chat: Chat,
    config: Config,
    meter: Meter | None = None,
    spare: bool = False,
) -> list[Episode]:
    """Plays with a new cache, so that nothing computed from older weights is ever read."""
    meter, clock = meter or Meter(), Clock()
    samplers = []

    @contextlib.contextmanager
    def policy() -> Iterator[ModelPolicy]:
        samplers.append(make_sampler(model, chat, config, hinted=any(job.hint for job in jobs)))
        with samplers[-1].using(model.variables) as sampler:
            yield ModelPolicy(chat, sampler, config.rollout, config.skills.in_student_prompt)

    episodes = envs.play(jobs, policy, clock, spare)
    meter.seconds["sampling"] += clock.sampling
    meter.seconds["environments"] += clock.environments
    sampled = sum(len(turn.tokens) for episode in episodes for turn in episode.turns)
    tokens = jax.process_count() * sum(sampler.computed_tokens for sampler in samplers)
    slots = jax.process_count() * sum(sampler.computed_slots for sampler in samplers)
    meter.count(model.architecture, tokens, sampled, slots=slots)
    return episodes


def evaluation_jobs(tasks: Sequence[Task], temperatures: Sequence[float], config: Config) -> list[Job]:
    """Every stage and every arm of one seed draws the same random numbers, which pairs their results."""
    cutoffs = Cutoffs(config.eval.top_k, config.eval.top_p, config.eval.min_p)
    return [
        Job(task, n, seeds.derive(config.seed, "evaluation", task.id, n), temperature, group, cutoffs=cutoffs)
        for group, task in enumerate(tasks)
        for temperature in dict.fromkeys(temperatures)
        for n in range(config.eval.samples if temperature else 1)
    ]
