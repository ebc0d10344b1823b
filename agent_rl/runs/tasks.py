"""A run's environment and tasks, checked before any model loads."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from agent_rl import plugins, seeds
from agent_rl.config import Config, EnvConfig, EvalConfig
from agent_rl.data.tasks import load_tasks
from agent_rl.envs.splits import check_disjoint, mixed, place_mistakes
from agent_rl.episode import Task
from agent_rl.errors import UsageError
from agent_rl.rollout.environments import Environments, Harness

SPLITS = ("train", "validation", "test")
T = TypeVar("T")
_log = logging.getLogger(__name__)


def _limits(config: EvalConfig) -> dict[str, int | None]:
    return {"train": None, "validation": config.max_validation_tasks, "test": config.max_test_tasks}


def open_environments(
    config: Config, env: Callable[..., Any] | None = None, splits: Sequence[str] = SPLITS
) -> Environments:
    """With the tasks of `splits`. `env` is an environment's class or a harness, in place of the config's."""
    keys = config.env
    if keys.harness:
        env = Harness(env or plugins.load(keys.harness, "harness"))
    options: dict[str, Any] = {"isolation": keys.isolation, "timeout": keys.timeout, "reward": keys.reward}
    envs = Environments(env or keys.name, keys.kwargs, **options, **vars(config.rollout))
    try:
        tasks, envs.tasks = _select(envs, keys, config.eval, splits)
        envs.check(tasks[splits[0]], expert="train" in splits)
    except BaseException:
        envs.close()
        raise
    return envs


def digest(envs: Environments, config: Config, limits: EvalConfig) -> str:
    """Changes if any task does that a run with these limits uses."""
    is_own, digest = _limits(limits) == _limits(config.eval), hashlib.sha256()
    for tasks in (envs.tasks if is_own else _select(envs, config.env, limits, SPLITS)[1]).values():
        for task in tasks:
            fields = [task.id, task.data, task.family, task.privileged, *task.prefix]
            digest.update(json.dumps(fields, sort_keys=True).encode())
    return digest.hexdigest()[:16]


def _select(
    envs: Environments, config: EnvConfig, caps: EvalConfig, splits: Sequence[str]
) -> tuple[dict[str, list[Task]], dict[str, list[Task]]]:
    """All tasks of the splits that are switched on, and those that are used."""
    limits = _limits(caps)
    tasks = {split: _load(envs, config, split) if limits[split] != 0 else [] for split in splits}
    check_disjoint(tasks)
    if not tasks[splits[0]]:
        raise UsageError(f"eval.max_{splits[0]}_tasks is 0, so there is nothing to play. Raise it.")
    used = {split: found[: limits[split]] for split, found in tasks.items()}
    for split, found in _mistakes(envs, config.mistakes, tasks).items():
        if split == "train":
            used[split] = mixed(tasks[split], found, config.mistake_share)
        else:
            used[split] += found[: limits[split]]
    return tasks, used


def _load(envs: Environments, config: EnvConfig, split: str) -> list[Task]:
    source = getattr(config, f"{split}_tasks")
    try:
        if envs.is_harness and (not source or source.startswith("split:")):
            raise UsageError(f"A harness brings no tasks. Name a file or function in env.{split}_tasks.")
        return load_tasks(source, split, envs.make)
    except UsageError as error:
        if source or split == "train":
            raise
        cure = f"The key is env.{split}_tasks; eval.max_{split}_tasks=0 does without."
        raise UsageError(f"{error} {cure}") from error


def _mistakes(envs: Environments, source: str | None, tasks: dict[str, list[Task]]) -> dict[str, list[Task]]:
    if not source:
        return {}
    mistakes = load_tasks(source, "train", envs.make)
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
