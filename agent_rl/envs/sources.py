"""Says where each split's tasks come from, and which of them are played."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from agent_rl import seeds
from agent_rl.data.tasks import load_tasks
from agent_rl.envs.splits import fingerprint
from agent_rl.episode import Task
from agent_rl.errors import UsageError

SPLITS = ("train", "validation", "test")


class Sources:
    """Loads each split once.

    Args:
        make_env: Makes the environment, which has the tasks of a split without a source.
        named: Each split's source, or None.
        held_out: The share of the training tasks that goes to each other split without a source.
        seed: Chooses those tasks.
    """

    def __init__(self, make_env: Callable[[], Any], named: Mapping[str, Any], held_out: float, seed: int):
        self._make_env, self.named, self.held_out, self._seed = make_env, named, held_out, seed
        self._cut = [split for split in SPLITS[1:] if held_out and named.get(split) is None]
        self._loaded: dict[str, list[Task]] = {}

    def load(self, split: str) -> list[Task]:
        if split not in self._loaded:
            origin = "train" if split in self._cut else split
            tasks = load_tasks(self.named.get(origin), origin, self._make_env)
            self._loaded |= self._divided(tasks) if origin == "train" and self._cut else {split: tasks}
        return self._loaded[split]

    def _divided(self, tasks: Sequence[Task]) -> dict[str, list[Task]]:
        """By content, so that a repeated task stays in one split and the rows' order does not matter."""
        keys = np.fromiter((seeds.derive(self._seed, fingerprint(task)) for task in tasks), np.uint64)
        distinct, ranks = np.unique(keys, return_inverse=True)
        count = max(1, round(self.held_out * len(distinct)))
        if count * len(self._cut) >= len(distinct):
            raise UsageError(
                f"held_out={self.held_out} leaves none of {len(distinct)} different tasks for training. "
                "Lower it, or add tasks."
            )
        homes = [*reversed(self._cut), "train"]
        divided: dict[str, list[Task]] = {split: [] for split in homes}
        for task, rank in zip(tasks, ranks.tolist(), strict=True):
            divided[homes[min(rank // count, len(self._cut))]].append(task)
        return divided


def sample(tasks: Sequence[Task], count: int, seed: int | None) -> list[Task]:
    """One task from each of `count` even stretches, so that a sorted file shows all its kinds.

    Without a seed, the first tasks.
    """
    if seed is None or not 0 < count < len(tasks):
        return list(tasks[:count])
    draw = seeds.generator(seed, "held-out sample")
    sizes = draw.permutation(np.diff(np.arange(count + 1) * len(tasks) // count))
    return [tasks[index] for index in np.cumsum(sizes) - 1 - draw.integers(sizes)]
