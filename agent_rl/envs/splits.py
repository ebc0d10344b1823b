"""Keeps the splits of tasks apart, also when they gain tasks that start from a mistake."""

import collections
import dataclasses
import itertools
import json
import math
from collections.abc import Mapping, Sequence

from agent_rl.data import task_files
from agent_rl.data.tasks import digest, plain
from agent_rl.episode import Task
from agent_rl.errors import UsageError

PART = "mix_part"
"""The field of a task's data that names its part of a mix."""


def fingerprint(task: Task) -> str:
    """Blind to what a file's format changes: a table has only text, under lower-case names."""
    if content_hash := task.data.get("content_hash"):  # Its other fields may only say where its files are.
        return digest(content_hash)
    cells = [
        (
            str(name).lower(),
            cell if isinstance(cell, str) else json.dumps(cell, sort_keys=True, default=plain),
        )
        for name, cell in task.data.items()
    ]
    return digest(sorted(cells) if task.data.keys() - {PART} else task.id)


def check_disjoint(splits: Mapping[str, Sequence[Task]]) -> None:
    """Refuses a task that is in two splits: the same data, or the same id where there is no data."""
    seen: dict[str, tuple[str, Task]] = {}
    # Only the later splits are indexed, since the first may hold a million tasks.
    later = {fingerprint(task) for tasks in [*splits.values()][1:] for task in tasks}
    for split, tasks in splits.items() if later else ():
        keyed = [(key, task) for task in tasks if (key := fingerprint(task)) in later]
        shared = [(task, *seen[key]) for key, task in keyed if key in seen]
        if shared:
            task, other, twin = shared[0]
            raise UsageError(
                f"{len(shared)} of the {len(tasks)} {split} tasks overlap another split: {split} task "
                f"{task.id!r} is {other} task {twin.id!r}. Scores on them would not be held out. "
                "Keep each task in one split. If the two differ, put what tells them apart in their data."
            )
        seen |= {key: (split, task) for key, task in keyed}


def place_mistakes(mistakes: Sequence[Task], splits: Mapping[str, Sequence[Task]]) -> dict[str, list[Task]]:
    """For each split, its tasks with the prefixes that were cut from them.

    A mistake names its task by id, and by its data if it has any. One that names none is left out.
    """
    homes = collections.defaultdict(list)
    for split, tasks in splits.items():
        for task in tasks:
            homes[task.id].append((split, task))
    placed: dict[str, list[Task]] = {split: [] for split in splits}
    for mistake in mistakes:
        if not mistake.prefix:
            raise UsageError(f"Task {mistake.id!r} has no prefix. Write the file with loops --tasks-out.")
        found = {
            split: task
            for split, task in homes[mistake.id]
            if not mistake.data or fingerprint(task) == fingerprint(mistake)
        }
        if len(found) > 1:
            raise UsageError(
                f"The id {mistake.id!r} is a task of {' and of '.join(found)}, so its mistake could leak "
                "from one to the other. Give the tasks of different splits different ids."
            )
        for split, task in found.items():
            placed[split].append(dataclasses.replace(task, prefix=mistake.prefix))
    return placed


def mixed(tasks: Sequence[Task], others: Sequence[Task], share: float) -> list[Task]:
    """Both lists, repeated and interleaved so that `others` make up `share` of any stretch."""
    if not others or share in (0, 1):
        return list(others if others and share else tasks)
    length = min(math.ceil(max(len(tasks) / (1 - share), len(others) / share)), 2 * task_files.MAX_TASKS)
    usual, other = itertools.cycle(tasks), itertools.cycle(others)
    return [next(other if int((n + 1) * share) > int(n * share) else usual) for n in range(length)]
