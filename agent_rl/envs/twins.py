"""Finds held-out tasks that open just as a training task does, though their data differs."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from agent_rl.episode import Task

_COMMON = 8
"""A value that more held-out tasks than this have, such as a system message, tells none of them apart."""
_MISSES = 8


def _values(data: Any) -> Iterator[str]:
    if isinstance(data, Mapping | list):
        for inner in data.values() if isinstance(data, Mapping) else data:
            yield from _values(inner)
    else:
        yield str(data).strip()


def find(
    train: Sequence[Task], held: Sequence[Task], opening: Callable[[Task], Any]
) -> list[tuple[Task, Task]]:
    """Each such task with its twin. `opening` gives what the agent first sees, or None.

    A reset may be costly, so a task is compared only with the training task that shares most of its data,
    and the search ends after a few pairs in a row that differ.
    """
    holders = collections.defaultdict(list)
    for index, task in enumerate(held):
        for value in set(_values(task.data)):
            holders[value].append(index)
    rare = {value: indices for value, indices in holders.items() if len(indices) <= _COMMON}
    nearest: dict[int, tuple[int, Task]] = {}
    for task in train if rare else ():
        shared: dict[int, int] = {}
        for value in rare.keys() & _values(task.data):
            shared |= {index: shared.get(index, 0) + len(value) for index in rare[value]}
        nearest |= {i: (size, task) for i, size in shared.items() if size > nearest.get(i, (0,))[0]}
    twins, misses = [], 0
    for index in sorted(nearest, key=lambda i: (-nearest[i][0] / sum(map(len, _values(held[i].data))), i)):
        task, twin = held[index], nearest[index][1]
        if (seen := opening(task)) is not None and seen == opening(twin):
            twins.append((task, twin))
            misses = 0
        elif (misses := misses + 1) == _MISSES:
            break
    return twins
