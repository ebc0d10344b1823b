"""Passes over tasks whose groups have been flat, since such a group carries no gradient."""

from collections.abc import Sequence

from agent_rl import Run, Task, seeds

_MEMORY = 0.5
"""The weight of a task's earlier groups beside its latest."""
_FAMILY_MEMORY = 0.9


class TaskChoice:
    """`flatness` is a moving average for each task that was played, and for each family."""

    def __init__(self, flatness: dict[str, float]):
        self.flatness = flatness

    def draw(self, run: Run, count: int, step: int) -> list[Task]:
        """The next tasks that are not passed over. Each keeps a chance, as the student may have changed."""
        chosen: list[Task] = []
        random = seeds.generator(run.config.seed, "choice", step, run.counts["tasks"])
        while len(chosen) < count:
            (task,) = run.next_tasks(1)
            flatness = next((self.flatness[key] for key in _keys(task) if key in self.flatness), 0.0)
            if random.random() >= run.config.rollout.skip_flat * flatness:
                chosen.append(task)
        return chosen

    def note(self, tasks: Sequence[Task], flat: Sequence[bool]) -> None:
        for task, is_flat in zip(tasks, flat, strict=True):
            for key, memory in zip(_keys(task), (_MEMORY, _FAMILY_MEMORY), strict=False):
                self.flatness[key] = memory * self.flatness.get(key, is_flat) + (1 - memory) * is_flat


def _keys(task: Task) -> list[str]:
    return [f"task {task.id}", f"family {task.family}"][: 1 + bool(task.family)]
