"""A run's environment and tasks, checked before any model loads."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from agent_rl import seeds
from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.envs import contract, registry
from agent_rl.envs.faults import EnvError
from agent_rl.envs.protocol import Env, Start
from agent_rl.envs.tasks import check_disjoint, load_tasks
from agent_rl.episode import Task
from agent_rl.errors import UsageError
from agent_rl.rollout.arena import Arena
from agent_rl.rollout.policies import too_long

SPLITS = ("train", "validation", "test")
T = TypeVar("T")


class World:
    """`tasks` has each of `splits`; one that the config switches off is empty. Close it when done."""

    def __init__(self, config: Config, env: Callable[..., Env] | None = None, splits: Sequence[str] = SPLITS):
        self._config = config
        make_env = registry.factory(env or config.env.name, config.env.kwargs)
        limits = {"train": None, "validation": config.eval.validation_tasks, "test": config.eval.test_tasks}
        tasks = {split: self._load(split, make_env) if limits[split] != 0 else [] for split in splits}
        check_disjoint(tasks)
        self.tasks = {split: found[: limits[split]] for split, found in tasks.items()}
        if not self.tasks[splits[0]]:
            raise UsageError(f"eval.{splits[0]}_tasks is 0, so there is nothing to play. Raise it.")
        contract.check(make_env, tasks[splits[0]], isolation=config.env.isolation, timeout=config.env.timeout)
        self.arena = Arena(make_env, config)

    def digest(self) -> str:
        """Changes if any task does."""
        digest = hashlib.sha256()
        for tasks in self.tasks.values():
            for task in tasks:
                digest.update(json.dumps(dataclasses.astuple(task), sort_keys=True).encode())
        return digest.hexdigest()[:16]

    def openings(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Start]]:
        """How these tasks open. One whose environment fails is left for training to count."""
        for task in tasks:
            with contextlib.closing(self.arena.runner.open()) as session, contextlib.suppress(EnvError):
                yield task, session.call("reset", task).result()

    def check_prompts(self, chat: Chat) -> None:
        """Refuses a prompt past the token cap. It tries the task with the most data in each split."""
        largest = [max(tasks, key=lambda task: len(str(task.data))) for tasks in self.tasks.values() if tasks]
        for task, start in self.openings(largest):
            ids, _ = chat.transcript(start.tools).prompt(start.messages)
            if len(ids) >= self._config.rollout.max_tokens:
                raise UsageError(f"In task {task.id!r} {too_long(len(ids), self._config.rollout)}.")

    def close(self) -> None:
        self.arena.close()

    def _load(self, split: str, make_env: Callable[[], Env]) -> list[Task]:
        source = getattr(self._config.env, f"{split}_tasks")
        try:
            return load_tasks(source, split, make_env)
        except UsageError as error:
            if source or split == "train":
                raise
            cure = f"The key is env.{split}_tasks; eval.{split}_tasks=0 does without."
            raise UsageError(f"{error} {cure}") from error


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
