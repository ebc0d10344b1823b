"""Trains in several environments at once, each with its own tasks, weight and figures."""

import dataclasses
import heapq
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from agent_rl.analysis.statistics import summarize
from agent_rl.data.tasks import borrowed
from agent_rl.envs import registry
from agent_rl.envs.protocol import Env
from agent_rl.envs.sources import SPLITS, Sources
from agent_rl.envs.splits import PART
from agent_rl.episode import Action, Episode, Task
from agent_rl.errors import UsageError, unknown

MAX_PASS = 10_000_000
_KEYS = ("env", "kwargs", "weight", "held_out", "split_seed", *(f"{split}_tasks" for split in SPLITS))
T = TypeVar("T", Task, Episode)


def by_part(items: Iterable[T]) -> dict[str | None, list[T]]:
    """Tasks or episodes under the name of their part. Those of no mix are under None."""
    parts: dict[str | None, list[T]] = {}
    for item in items:
        task = item.task if isinstance(item, Episode) else item
        parts.setdefault(task.data.get(PART), []).append(item)
    return parts


def figures(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The usual statistics of each part, as `PART/KEY`."""
    parts = by_part(episodes).items()
    return {f"{name}/{key}": value for name, own in parts if name for key, value in summarize(own).items()}


def weighted(tasks: Sequence[Task], weights: Mapping[str, float]) -> list[Task]:
    """Every task, repeated and interleaved so that each part has its share of any stretch."""
    parts = [(weights[name], own) for name, own in by_part(tasks).items() if name and weights[name]]
    rounds = max(len(own) / weight for weight, own in parts)
    if rounds * sum(weights.values()) > MAX_PASS:
        raise UsageError(
            f"With these weights, one pass over the mix has more than {MAX_PASS:,} tasks. Give a part with "
            "many tasks more weight, or fewer tasks."
        )

    def timed(weight: float, own: list[Task]) -> Iterable[tuple[float, Task]]:
        return zip(((n + 0.5) / weight for n in range(round(rounds * weight))), itertools.cycle(own))

    return [task for _, task in heapq.merge(*itertools.starmap(timed, parts), key=operator.itemgetter(0))]


class _Part:
    def __init__(self, name: str, spec: Any):
        if (
            not re.fullmatch(r"[\w-]+", name)
            or name in ("env", "reward", "time")
            or not isinstance(spec, Mapping)
        ):
            raise UsageError(
                'Write a part as name={"env": ..., "weight": ...}, not named env, reward or time.'
            )
        for key in sorted(spec.keys() - set(_KEYS)):
            raise unknown("key", key, _KEYS)
        self.name, self.weight, share = name, spec.get("weight", 1), spec.get("held_out", 0)
        for key, value, limit in (("weight", self.weight, math.inf), ("held_out", share, 1)):
            if not isinstance(value, int | float) or not 0 <= value < limit:
                raise UsageError(f"{key} must be at least 0 and below {limit}, not {value!r}.")
        self.make = registry.factory(spec.get("env", name), spec.get("kwargs"))
        self._sources = (
            {split: spec.get(f"{split}_tasks") for split in SPLITS},
            share,
            spec.get("split_seed", 0),
        )
        with borrowed(self.make) as (env, _):
            self.has_expert = hasattr(env, "expert")

    def tasks(self, split: str) -> list[Task]:
        """Under ids and families of the part's own, so that no skill or group spans two parts."""
        tasks = Sources(self.make, *self._sources).load(split) if self.weight or split != "train" else []
        if any(PART in task.data for task in tasks):
            raise UsageError(
                f"A task has the field {PART!r}, as in a mix within a mix. List all parts in one."
            )
        name = self.name
        return [
            dataclasses.replace(
                t, id=f"{name}/{t.id}", family=f"{name}/{t.family}", data={**t.data, PART: name}
            )
            for t in tasks
        ]

    def own(self, task: Task) -> Task:
        """The task as its environment gave it."""
        id, family = (text.removeprefix(f"{self.name}/") for text in (task.id, task.family))
        data = {key: value for key, value in task.data.items() if key != PART}
        return dataclasses.replace(task, id=id, family=family, data=data)


def _naming(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except UsageError as error:
        raise UsageError(f"In the mix's part {name!r}: {error}") from error


def mix(**parts: Mapping[str, Any]) -> type[Env]:
    """Makes one environment class from several parts. Each task is played in the part that it came from.

    Each part is a dict that may have `env` (by default the part's name), `kwargs`, `weight` (by default 1),
    and the config's keys `train_tasks`, `validation_tasks`, `test_tasks`, `held_out` and `split_seed`.
    """
    made: dict[str, _Part] = {name: _naming(name, _Part, name, spec) for name, spec in parts.items()}
    if not any(part.weight for part in made.values()):
        raise UsageError("""A mix needs a part with a weight, as in env.kwargs.desk='{"weight": 1}'.""")

    class Mix:
        mix_weights = {name: part.weight for name, part in made.items()}
        _env: Any = None

        def __init__(self) -> None:
            if all(part.has_expert for part in made.values()):
                self.expert = lambda: self._env.expert()

        def tasks(self, split: str) -> list[Task]:
            return [task for name, part in made.items() for task in _naming(name, part.tasks, split)]

        def reset(self, task: Task) -> Any:
            if task.data.get(PART) not in made:
                raise UsageError(f"Task {task.id!r} is of no part of the mix. Name its source in a part.")
            part = made[task.data[PART]]
            self._env = part.make()
            return self._env.reset(part.own(task))  # The runner awaits what an async part returns.

        def step(self, action: Action) -> Any:
            return self._env.step(action)

        def close(self) -> Any:
            return self._env.close() if hasattr(self._env, "close") else None

        @staticmethod
        def summarize(episodes: Sequence[Episode]) -> dict[str, Any]:
            own: dict[str, Any] = {}
            for name, played in by_part(episodes).items():
                if name in made and (summary := getattr(made[name].make.func, "summarize", None)):  # type: ignore
                    played = [dataclasses.replace(e, task=made[name].own(e.task)) for e in played]
                    own |= {f"{name}/{key}": value for key, value in summary(played).items()}
            return own | figures(episodes)

    return Mix
