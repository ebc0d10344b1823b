"""Plays a list of jobs on all hosts, and gives every host all of the episodes."""

import contextlib
import dataclasses
import logging
import math
import numbers
from collections.abc import Callable, Iterator, Sequence

import jax

from agent_rl import hosts, plugins, stopping
from agent_rl.config import Config
from agent_rl.envs.faults import describe
from agent_rl.envs.protocol import Env
from agent_rl.envs.runners import make_runner
from agent_rl.episode import REFUSED, End, Episode
from agent_rl.errors import UsageError
from agent_rl.rollout import scheduler
from agent_rl.rollout.outages import Patience, broke, commonest_failure
from agent_rl.rollout.play import Turns, play
from agent_rl.rollout.policies import Job, Policy


class Unscored(UsageError):
    """What was played gives no result. All hosts raise it together, so they can go on together."""


class Arena:
    """The environments of a run. Hosts play their shares alone, so none waits on another's branch.

    `turns` plays an episode of something other than an `Env`, such as a harness.
    """

    def __init__(self, make_env: Callable[[], Env], config: Config, turns: Turns | None = None):
        self._config, self._turns = config, turns
        self._reward = plugins.load(config.env.reward, "reward") if config.env.reward else None
        self.runner = make_runner(make_env, config.env.isolation, config.env.timeout)
        self._progress: scheduler.Progress | None = None
        self._warned: set[str] = set()
        self.patience: Patience | None = None
        """With it, `play` waits for an outage to end."""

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
        clock: scheduler.Clock | None = None,
        spare: bool = False,
    ) -> list[Episode]:
        """An episode for each job. Unless they are `spare`, it is an error if all of them break.

        A policy that caches is given as a function that opens a new one, for each attempt in an outage.
        """

        def attempt(jobs: Sequence[Job]) -> list[Episode]:
            with policy() if callable(policy) else contextlib.nullcontext(policy) as opened:
                return self._attempt(jobs, opened, clock or scheduler.Clock())

        episodes = self.patience.play(jobs, attempt) if self.patience else attempt(jobs)
        self._settle_refusals(episodes)
        if episodes and not spare and all(map(broke, episodes)):
            raise Unscored(f"All {len(episodes)} episodes failed. {commonest_failure(episodes)}")
        return episodes

    def _attempt(self, jobs: Sequence[Job], policy: Policy, clock: scheduler.Clock) -> list[Episode]:
        config, count = self._config.rollout, jax.process_count()
        own = [job for job in jobs if job.group % count == jax.process_index()]
        plays = [
            play(dataclasses.replace(job, group=job.group // count), policy, self.runner, config, self._turns)
            for job in own
        ]
        with stopping.interruptible():
            episodes = scheduler.run(
                plays, policy.advance, config.concurrency, config.lockstep, clock, self._progress
            )
            for episode in episodes:
                policy.settle(episode)
                self._settle_reward(episode)
        if count == 1:
            return episodes
        shares = [iter(share) for share in hosts.gather([episode.to_record() for episode in episodes])]
        return [Episode.from_record(next(shares[job.group % count])) for job in jobs]

    def has_expert(self) -> bool:
        with contextlib.closing(self.runner.open()) as session:
            return "expert" in session.call("__dir__").result()

    def close(self) -> None:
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

    def _settle_reward(self, episode: Episode) -> None:
        if self._reward and not episode.failed:
            name = f"The reward {self._config.env.reward}"
            try:
                reward = self._reward(episode)
            except Exception as error:  # Its grader may be down.
                episode.end, episode.error = End.ENV_ERROR, f"{name} raised {describe(error)}"
            else:
                if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
                    raise UsageError(
                        f"{name}, on task {episode.task.id!r}, returned {reward!r}. It must return a finite "
                        "number."
                    )
                episode.reward = float(reward)
        if episode.failed or (episode.capped and self._config.rollout.capped == "zero"):
            episode.reward = 0.0
