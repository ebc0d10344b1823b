"""A run's environment and tasks, checked before any model loads."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from agent_rl import plugins, seeds
from agent_rl.analysis.statistics import summarize
from agent_rl.chat import Chat
from agent_rl.config import Config, EvalConfig
from agent_rl.envs import contract, registry
from agent_rl.envs.faults import EnvError, describe
from agent_rl.envs.protocol import Env, Start
from agent_rl.envs.splits import check_disjoint, mixed, place_mistakes
from agent_rl.envs.tasks import load_tasks, plain
from agent_rl.episode import Episode, Task
from agent_rl.errors import UsageError
from agent_rl.rollout import relayed
from agent_rl.rollout.arena import Arena, Unscored
from agent_rl.rollout.policies import too_long
from agent_rl.serving import harness

SPLITS = ("train", "validation", "test")
T = TypeVar("T")
_log = logging.getLogger(__name__)


def _limits(config: EvalConfig) -> dict[str, int | None]:
    return {"train": None, "validation": config.max_validation_tasks, "test": config.max_test_tasks}


class World:
    """`tasks` has each of `splits`; one that the config switches off is empty. Close it when done.

    `env` is an environment's class, or a harness.
    """

    def __init__(self, config: Config, env: Callable[..., Any] | None = None, splits: Sequence[str] = SPLITS):
        self._config = config
        if config.env.harness and env is None:
            env = plugins.load(config.env.harness, "harness")
        self._is_harness = bool(config.env.harness) or harness.is_harness(env)
        if env and self._is_harness:
            make_env = harness.factory(env, config.env.kwargs)
        else:
            make_env = registry.factory(env or config.env.name, config.env.kwargs)
        self._own_summary = getattr(getattr(make_env, "func", None), "summarize", None)
        self._make_env, self._splits = make_env, splits
        tasks, self.tasks = self._select(config.eval)
        first, isolation, timeout = tasks[splits[0]], config.env.isolation, config.env.timeout
        if self._is_harness:
            harness.check(make_env, first, isolation, timeout)
        else:
            contract.check(make_env, first, isolation=isolation, timeout=timeout, expert="train" in splits)
        self.arena = Arena(make_env, config, relayed.turns if self._is_harness else None)

    def digest(self, limits: EvalConfig) -> str:
        """Changes if any task does that a run with these limits uses."""
        is_own = _limits(limits) == _limits(self._config.eval)
        digest = hashlib.sha256()
        for tasks in (self.tasks if is_own else self._select(limits)[1]).values():
            for task in tasks:
                fields = [task.id, task.data, task.family, task.privileged, *task.prefix]
                digest.update(json.dumps(fields, sort_keys=True).encode())
        return digest.hexdigest()[:16]

    def summarize(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        """The usual statistics, and those of the environment's own `summarize(episodes)` if it has one."""
        if not self._own_summary:
            return summarize(episodes)
        try:
            own = dict(self._own_summary([episode for episode in episodes if not episode.task.prefix]))
            own = json.loads(json.dumps(own, default=plain))
        except Exception as error:
            raise Unscored(f"The environment's summarize raised {describe(error)}") from error
        return own | summarize(episodes)

    def openings(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Start]]:
        """How these tasks open. One whose environment fails is left for training to count."""
        for task in tasks:
            with contextlib.closing(self.arena.runner.open()) as session, contextlib.suppress(EnvError):
                yield task, session.call("reset", task).result()

    def largest_openings(self) -> list[tuple[Task, Start]]:
        """Those of the task with the most data in each split."""
        largest = [max(tasks, key=lambda task: len(str(task.data))) for tasks in self.tasks.values() if tasks]
        return list(self.openings(largest))

    def check_prompts(self, chat: Chat) -> None:
        """Refuses a prompt past the token cap."""
        for task, start in self.largest_openings():
            ids, _ = chat.transcript(start.tools).prompt(start.messages)
            if len(ids) >= self._config.rollout.max_tokens:
                raise UsageError(f"In task {task.id!r} {too_long(len(ids), self._config.rollout)}.")

    def close(self) -> None:
        self.arena.close()

    def _select(self, config: EvalConfig) -> tuple[dict[str, list[Task]], dict[str, list[Task]]]:
        """All tasks of the splits that are switched on, and those that are used."""
        limits, splits, make_env = _limits(config), self._splits, self._make_env
        tasks = {split: self._load(split, make_env) if limits[split] != 0 else [] for split in splits}
        check_disjoint(tasks)
        if not tasks[splits[0]]:
            raise UsageError(f"eval.max_{splits[0]}_tasks is 0, so there is nothing to play. Raise it.")
        used = {split: found[: limits[split]] for split, found in tasks.items()}
        for split, found in self._mistakes(tasks, make_env).items():
            if split == "train":
                used[split] = mixed(tasks[split], found, self._config.env.mistake_share)
            else:
                used[split] += found[: limits[split]]
        return tasks, used

    def _load(self, split: str, make_env: Callable[[], Env]) -> list[Task]:
        source = getattr(self._config.env, f"{split}_tasks")
        try:
            if self._is_harness and (not source or source.startswith("split:")):
                raise UsageError(f"A harness brings no tasks. Name a file or function in env.{split}_tasks.")
            return load_tasks(source, split, make_env)
        except UsageError as error:
            if source or split == "train":
                raise
            cure = f"The key is env.{split}_tasks; eval.max_{split}_tasks=0 does without."
            raise UsageError(f"{error} {cure}") from error

    def _mistakes(self, tasks: dict[str, list[Task]], make_env: Callable[[], Env]) -> dict[str, list[Task]]:
        source = self._config.env.mistakes
        if not source:
            return {}
        mistakes = load_tasks(source, "train", make_env)
        placed = place_mistakes(mistakes, tasks)
        first = next(iter(tasks))
        if not placed[first]:
            _log.warning(
                "None of the %d mistakes in %s was cut from a %s task. The first names the task %r.",
                *(len(mistakes), source, first, mistakes[0].id),
            )
        return placed


class Stream(Generic[T]):
    """Items pass after pass, so that one position says where a run is."""

    def __init__(self, items: Sequence[T], seed: int, shuffle: bool):
        self._items, self._seed, self._shuffle = items, seed, shuffle
        self._pass, self._order = -1, list(range(len(items)))

    def __getitem__(self, position: int) -> T:
        number, index = divmod(position, len(self._items))
        if self._shuffle and number != self._pass:
            self._pass = number
            self._order = seeds.generator(self._seed, number).permutation(len(self._items)).tolist()
        return self._items[self._order[index]]
