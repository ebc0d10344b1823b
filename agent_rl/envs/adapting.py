"""What the adapters share. Outside environments have seeds for tasks, and rewards for an outcome."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

from agent_rl.envs.protocol import Start, Step
from agent_rl.episode import Task, Tool
from agent_rl.errors import UsageError, unknown

_SEEDS_PER_SPLIT = 1_000_000
_SPLITS = ("train", "validation", "test")


def check_count(name: str, count: Any) -> None:
    if not isinstance(count, int) or not 0 <= count <= _SEEDS_PER_SPLIT:
        raise UsageError(f"{name} must be a whole number from 0 to {_SEEDS_PER_SPLIT:,}, not {count!r}.")


def seed_tasks(split: str, counts: Mapping[str, int]) -> list[Task]:
    """A task for each seed. Each split has its own range of seeds, whatever the counts."""
    if split not in _SPLITS:
        raise unknown("split", split, _SPLITS)
    check_count(f"{split}_seeds", count := counts[split])
    first = _SPLITS.index(split) * _SEEDS_PER_SPLIT
    return [Task(f"seed-{seed}", {"seed": seed}) for seed in range(first, first + count)]


def seed_of(task: Task) -> int:
    """The task's `seed`. One without gets a seed from its id, so that siblings face the same problem."""
    seed = str(task.data.get("seed", zlib.crc32(task.id.encode()))).strip()  # CSV files hold only text.
    if not seed.isdecimal() or int(seed) >= 2**32:
        raise UsageError(f"The seed of task {task.id!r} must be a whole number below 2**32, not {seed!r}.")
    return int(seed)


def opening(instructions: str | None, observation: str, tools: list[Tool]) -> Start:
    system = [{"role": "system", "content": instructions}] if instructions else []
    return Start([*system, {"role": "user", "content": observation or "Begin."}], tools)


class Score:
    """Sums an episode's rewards. Completion is their share of `success_reward`."""

    def __init__(self, success_reward: float) -> None:
        if not isinstance(success_reward, int | float) or not 0 < success_reward < math.inf:
            raise UsageError(f"success_reward must be a number above 0, not {success_reward!r}.")
        self._success_reward = success_reward
        self.total = 0.0

    def step(self, observation: str | list[str], reward: float, done: bool, info: Mapping[str, Any]) -> Step:
        """A `success` or `is_success` in `info` overrules the rewards."""
        self.total += reward
        share = self.total / self._success_reward
        reached = share > 1 - 1e-6  # Shares that add up to 1 may fall short by rounding.
        success = done and bool(info.get("success", info.get("is_success", reached)))
        completion = 1.0 if success else min(1.0, max(0.0, share))
        return Step(observation, done, reward, success=success, completion=completion)
