"""On-policy self-distillation: the teacher is the student, shown a hint that the student is not."""

from collections.abc import Sequence

from agent_rl import Episode, Model, Task, UsageError
from agent_rl.methods import terms
from agent_rl.methods.opd import Opd


class Opsd(Opd):
    """The hint is the task's privileged text."""

    ignored: tuple[str, ...] = (*terms.SKILLS, "decision.")

    def declare_teacher(self) -> None:
        """A teacher that is synchronised at each step needs no weights of its own."""
        keys, rollout = self.config.teacher, self.config.rollout
        if keys.model is not None:
            raise UsageError("teacher.model is for opd; in opsd and skill_sd the student teaches itself.")
        if self.has_teacher and keys.sync_every != 1:
            self.snapshots = (*self.snapshots, "teacher")
        self.hint_tokens, self._shown = keys.max_hint_tokens, keys.acts or not self.has_teacher
        needed = rollout.max_tokens + self.hint_tokens
        if self._shown and (rollout.cache_tokens or needed) < needed:
            raise UsageError(
                f"rollout.cache_tokens must hold rollout.max_tokens + teacher.max_hint_tokens, which is "
                f"{needed}. Raise it."
            )

    def start(self) -> None:
        super().start()
        if type(self).hints is Opsd.hints and not any(task.privileged for task in self.run.tasks["train"]):
            raise UsageError(
                "The method opsd shows the teacher each task's `privileged` text, and no task has any."
            )

    def hints(self, tasks: Sequence[Task]) -> list[str]:
        return [task.privileged or "" for task in tasks]

    def teacher(self) -> Model:
        return self.run.model("teacher") if "teacher" in self.snapshots else self.run.student

    def teaches(self, group: Sequence[Episode]) -> bool:
        """A student with no hint has nothing to teach itself."""
        return self.has_teacher and bool(group[0].teacher_text)

    def collect(self, step: int) -> list[list[Episode]]:
        every = self.config.teacher.sync_every
        if "teacher" in self.snapshots and every and (step - 1) % every == 0:
            self.run.snapshot("teacher")
        return super().collect(step)

    def play(self, tasks: Sequence[Task], step: int) -> list[list[Episode]]:
        hints = list(map(self.run.fitted, self.hints(tasks)))
        player = self.teacher() if self.config.teacher.acts else None
        groups = self.run.roll_out(tasks, step, hints=hints if self._shown else None, player=player)
        for group, hint in zip(groups, hints, strict=True):
            for episode in group:
                episode.teacher_text = hint or None
        return groups
