"""Tells an outage from episodes that fail by themselves, and waits it out."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence

import jax

from agent_rl import hosts, stopping
from agent_rl.episode import End, Episode, Task
from agent_rl.errors import UsageError
from agent_rl.rollout.policies import Job

Attempt = Callable[[Sequence[Job]], list[Episode]]
"""Plays jobs on all hosts from a clean start, so that a second attempt repeats the first exactly."""
_CONTROLS = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


def broke(episode: Episode) -> bool:
    """A replay that diverges has no outcome either, but nothing is broken."""
    return episode.failed and episode.end != End.DIVERGED


def commonest_failure(episodes: Sequence[Episode]) -> str:
    failed = [episode for episode in episodes if episode.failed]
    error = collections.Counter(episode.error for episode in failed).most_common(1)[0][0]
    first = next(episode for episode in failed if episode.error == error)
    return f"Task {first.task.id!r} ended with {first.end}: {error}"


class Patience:
    """It is an outage if, on some host, tasks that worked before fail too. Until one has worked, none is."""

    def __init__(self, seconds: float, say: Callable[[str], None], worked: Sequence[Task]):
        self._seconds, self._say = seconds, say
        self._controls = [Job(task) for task in worked[:_CONTROLS]]

    def play(self, jobs: Sequence[Job], attempt: Attempt) -> list[Episode]:
        """What the jobs give once there is no outage. All are played again, as batches affect rounding."""
        began, repeated = None, False
        while True:
            episodes = attempt(jobs)
            self._remember([job for job, episode in zip(jobs, episodes, strict=True) if not broke(episode)])
            broken = sum(map(broke, episodes))
            if not (broken and self._controls and self._seconds):
                return episodes
            if cause := self._outage(attempt):
                began = began or time.monotonic()
                self._wait(cause, began, attempt)
            elif 2 * broken > len(episodes) and not repeated:  # It may have ended a moment ago.
                repeated = True
            else:
                return episodes

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """What is played meanwhile does not displace training's tasks, which may need another service."""
        before = self._controls
        yield
        self._controls = before or self._controls

    def _remember(self, worked: Sequence[Job]) -> None:
        """The latest come first. Those of this attempt would work again, with the same weights and seeds."""
        by_task: dict[str, Job] = {}
        for job in [*worked, *self._controls]:
            by_task.setdefault(job.task.id, job)
        self._controls = [dataclasses.replace(job, hint="") for job in [*by_task.values()][:_CONTROLS]]

    def _outage(self, attempt: Attempt) -> str | None:
        """Its cause, if there is one."""
        count = jax.process_count()
        jobs = [job for job in self._controls for _ in range(count)]
        episodes = attempt([dataclasses.replace(job, group=number) for number, job in enumerate(jobs)])
        shares = (episodes[host::count] for host in range(count))
        return next((commonest_failure(share) for share in shares if all(map(broke, share))), None)

    def _wait(self, cause: str | None, began: float, attempt: Attempt) -> None:
        self._say(f"Every episode is failing. Waiting up to {self._seconds:g} s for that to end. {cause}")
        pause = _FIRST_PAUSE
        while cause:
            left = min(hosts.gather(began + self._seconds - time.monotonic()))
            if left <= 0:
                raise UsageError(
                    f"Every episode has failed for {self._seconds:g} s (env.outage_seconds). {cause}"
                )
            with stopping.interruptible():
                time.sleep(min(pause, left))
            hosts.wait()
            pause, cause = min(2 * pause, _LONGEST_PAUSE), self._outage(attempt)
        self._say(f"The outage has ended after {time.monotonic() - began:.0f} s.")
