"""Plays a list of jobs on all hosts, and gives every host all of the episodes."""

import collections
import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax

from agent_rl import hosts, presets, stopping
from agent_rl.analysis.statistics import summarize
from agent_rl.chat import Chat
from agent_rl.config import STEP_KEYS, EnvConfig, RolloutConfig
from agent_rl.data.tasks import plain
from agent_rl.envs import contract, registry
from agent_rl.envs.faults import EnvError
from agent_rl.envs.prompts import UNGRADED
from agent_rl.envs.protocol import Start
from agent_rl.envs.results import rounded
from agent_rl.envs.runners import make_runner
from agent_rl.episode import REFUSED, Episode, Task
from agent_rl.errors import UsageError, describe
from agent_rl.learning import overlap
from agent_rl.rollout import relayed, scheduler
from agent_rl.rollout.outages import Patience, broke, commonest_failure
from agent_rl.rollout.play import play
from agent_rl.rollout.policies import Job, Policy, too_long
from agent_rl.rollout.rewards import Reward, Rewards
from agent_rl.serving import harness


class Unscored(UsageError):
    """What was played gives no result. All hosts raise it together, so they can go on together."""


class Harness(functools.partial):
    """Marks a function as a harness, whatever its parameters are called."""


def checked_limits(limits: Mapping[str, Any]) -> RolloutConfig:
    if misplaced := [name for name in limits if name in STEP_KEYS]:
        raise UsageError(f"{misplaced[0]} is no limit of an episode. Your loop or roll_out sets it.")
    return presets.section(RolloutConfig, limits)


class Environments:
    """Makes an environment for each episode, and plays episodes in them. Use it in a `with` statement.

    Each host plays its share of the episodes independently, so that no host waits for another during play.

    Args:
        env: An environment's class, a built-in name, `module:Class`, or a harness, `run(task, base_url)`.
        kwargs: The keyword arguments that `env` is called with.
        isolation: Where each environment runs: `thread` or `process`.
        timeout: Seconds that one `reset`, `step` or call of a reward function may take.
        reward: A reward function, its `module:function` or a `Judge`; or a list or a dict of these.
        reward_weights: A weight for each reward. By default each is 1.
        limits: The config's `rollout` keys for one episode, such as `max_turns`.
    """

    def __init__(
        self,
        env: str | Callable[..., Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        isolation: str = "thread",
        timeout: float = 120.0,
        reward: Reward | None = None,
        reward_weights: Sequence[float] = (),
        **limits: Any,
    ):
        self.limits = checked_limits(limits)
        presets.section(EnvConfig, {"isolation": isolation, "timeout": timeout})
        self._isolation, self._timeout = isolation, timeout
        self.is_harness = isinstance(env, Harness) or harness.is_harness(env)
        if self.is_harness and callable(env):
            self.make = harness.factory(env, kwargs or {})
        else:
            self.make = registry.factory(env, kwargs)
        self.rewards = Rewards(reward, reward_weights, timeout)
        self.runner = make_runner(self.make, isolation, timeout)
        self.tasks: dict[str, list[Task]] = {}
        """In a run, its tasks by split. A split that is switched off is empty."""
        self.sources: Any = None
        """In a run, the `Sources` of those tasks."""
        self._progress: scheduler.Progress | None = None
        self._warned: set[str] = set()
        self.patience: Patience | None = None
        """With it, `play` waits for an outage to end."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check(self, tasks: Sequence[Task], expert: bool) -> None:
        """Refuses an environment that breaks its contract on a few of these tasks."""
        self.rewards.check(tasks)
        if self.is_harness:
            harness.check(self.make, tasks, self._isolation, self._timeout)
        else:
            contract.check(self.make, tasks, isolation=self._isolation, timeout=self._timeout, expert=expert)

    @contextlib.contextmanager
    def watched(self, progress: scheduler.Progress) -> Iterator[None]:
        """Tells `progress` of this host's share of whatever is played meanwhile."""
        self._progress = progress
        try:
            yield
        finally:
            self._progress = None

    def play(
        self,
        jobs: Sequence[Job],
        policy: Policy | Callable[[], contextlib.AbstractContextManager[Policy]],
        spare: bool = False,
        limits: RolloutConfig | None = None,
        graded: bool = True,
    ) -> list[Episode]:
        """An episode for each job. Unless they are `spare`, it is an error if all of them break.

        A policy that caches is given as a function that opens a new one, for each attempt in an outage.
        Unless the episodes are `graded`, no reward function or judge is asked about them.
        """

        def attempt(jobs: Sequence[Job]) -> list[Episode]:
            with policy() if callable(policy) else contextlib.nullcontext(policy) as opened:
                return self._attempt(jobs, opened, limits or self.limits, graded)

        overlap.pause()
        episodes = self.patience.play(jobs, attempt) if self.patience else attempt(jobs)
        self._settle_refusals(episodes)
        if episodes and not spare and all(map(broke, episodes)):
            raise Unscored(f"All {len(episodes)} episodes failed. {commonest_failure(episodes)}")
        return episodes

    def _attempt(
        self, jobs: Sequence[Job], policy: Policy, config: RolloutConfig, graded: bool
    ) -> list[Episode]:
        turns, count = relayed.turns if self.is_harness else None, jax.process_count()
        own = [job for job in jobs if job.group % count == jax.process_index()]
        plays = [
            play(dataclasses.replace(job, group=job.group // count), policy, self.runner, config, turns)
            for job in own
        ]
        delay = config.answer_delay if config.lockstep else None
        with stopping.interruptible(), overlap.playing():
            episodes = scheduler.run(plays, policy.advance, config.concurrency, delay, self._progress)
            for episode in episodes:
                policy.settle(episode)
            if graded:
                self._score(own, episodes, config)
        if count == 1:
            return episodes
        shares = [
            iter(share) for share in hosts.gather([episode.to_record(routes=True) for episode in episodes])
        ]
        return [Episode.from_record(next(shares[job.group % count])) for job in jobs]

    def summarize(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        """The usual statistics, and those of the environment's own `summarize(episodes)` if it has one."""
        if not (own_summary := getattr(getattr(self.make, "func", None), "summarize", None)):
            return summarize(episodes)
        try:
            own = dict(own_summary([episode for episode in episodes if not episode.task.prefix]))
            own = json.loads(json.dumps(own, default=plain))
        except Exception as error:
            raise Unscored(f"The environment's summarize raised {describe(error)}") from error
        return own | summarize(episodes)

    def openings(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Start]]:
        """How these tasks open. One whose environment fails is left for training to count."""
        for task in tasks:
            with contextlib.closing(self.runner.open()) as session, contextlib.suppress(EnvError):
                yield task, session.call("reset", task).result()

    def largest_openings(self) -> list[tuple[Task, Start]]:
        """Those of the task with the most data in each split."""
        largest = [max(tasks, key=lambda task: len(str(task.data))) for tasks in self.tasks.values() if tasks]
        return list(self.openings(largest))

    def check_prompts(self, chat: Chat) -> None:
        """Refuses a prompt past the token cap."""
        for task, start in self.largest_openings():
            ids, _ = chat.transcript(start.tools).prompt(start.messages)
            if len(ids) >= self.limits.max_tokens:
                raise UsageError(f"In task {task.id!r} {too_long(len(ids), self.limits)}.")

    def has_expert(self) -> bool:
        with contextlib.closing(self.runner.open()) as session:
            return "expert" in session.call("__dir__").result()

    def close(self) -> None:
        with contextlib.closing(self.rewards):
            self.runner.close()

    def _settle_refusals(self, episodes: Sequence[Episode]) -> None:
        """Warns once of each cause, and gives every episode its count, so that means are over all."""
        for key in sorted(
            {key for episode in episodes for key in episode.metrics if key.startswith(REFUSED)}
        ):
            counts = [episode.metrics.setdefault(key, 0.0) for episode in episodes]
            if key not in self._warned:
                self._warned.add(key)
                logging.getLogger(__name__).warning(
                    "%d requests in %d of %d episodes were refused because of %r, and the harness went on. "
                    "Their rewards may not be the model's doing. Print the error in the harness, and mend "
                    "the request.",
                    *(sum(counts), sum(map(bool, counts)), len(counts), key.removeprefix(REFUSED)),
                )

    def _score(self, jobs: Sequence[Job], episodes: Sequence[Episode], config: RolloutConfig) -> None:
        groups = collections.defaultdict(list)
        for job, episode in zip(jobs, episodes, strict=True):
            if not episode.failed:
                groups[job.group, job.task.id, job.temperature].append(episode)
        ungraded = [episode for episode in episodes if episode.metrics.pop(UNGRADED, None)]
        if self.rewards:
            self.rewards.score([*groups.values()], config.concurrency)
        elif ungraded and UNGRADED not in self._warned:
            self._warned.add(UNGRADED)
            logging.getLogger(__name__).warning("Every reply scores 0. Name a reward in env.reward.")
        for episode in ungraded:
            first = next((value for name, value in episode.rewards.items() if "/" not in name), 0.0)
            episode.completion = 0.0 if episode.failed else min(max(rounded(first), 0.0), 1.0)
            episode.success = episode.completion == 1
        for episode in episodes:
            if episode.failed or (episode.capped and config.capped == "zero"):
                episode.reward = 0.0
