"""On-policy self-distillation: the teacher is the student, shown a hint that the student is not."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from agent_rl import Batch, Episode, Model, Task, UsageError, roll_out
from agent_rl.methods import terms
from agent_rl.methods.grpo import Groups
from agent_rl.methods.opd import Opd

_PROBES = 3


class Opsd(Opd):
    """The hint is the task's privileged text."""

    decay: float | None = None
    ignored: tuple[str, ...] = (*terms.SKILLS, "routes.", "decision.")

    def declare_teacher(self) -> None:
        """A teacher that is synchronised at each step needs no weights of its own."""
        keys, rollout = self.config.teacher, self.config.rollout
        if keys.model is not None:
            raise UsageError("teacher.model is for opd; in opsd and skill_sd the student teaches itself.")
        self._gains: list[float] = []
        self.decay = self.decay if keys.decay is None else keys.decay
        if self.has_teacher and (keys.sync_every != 1 or self.decay is not None):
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
        return self.has_teacher and any(episode.teacher_text for episode in group)

    def collect(self, step: int) -> list[list[Episode]]:
        every = self.config.teacher.sync_every
        if "teacher" in self.snapshots and self.decay is not None:
            if self.decay < 1:
                self.run.snapshot("teacher", keep=self.decay)
        elif "teacher" in self.snapshots and every and (step - 1) % every == 0:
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

    def label(self, groups: Groups, step: int) -> Batch:
        every = self.config.teacher.probe_every
        if every and step % every == 0 and (hinted := [g[0] for g in groups if g[0].teacher_text]):
            self._probe([episode.task for episode in hinted], [str(e.teacher_text) for e in hinted])
        return super().label(groups, step)

    def _probe(self, tasks: Sequence[Task], hints: Sequence[str]) -> None:
        """The teacher plays the step's tasks greedily, with their hints and without."""
        with self.run.sampler(self.teacher(), hinted=True) as sampler:
            played = roll_out(
                sampler, self.run.envs, [*tasks] * 2, temperature=0, hints=[*hints, *[""] * len(tasks)]
            )
        pairs = [
            (a, b)
            for (a,), (b,) in zip(played, played[len(tasks) :], strict=False)
            if not a.failed | b.failed
        ]
        if not pairs:
            return
        hinted, plain = np.mean([(a.reward, b.reward) for a, b in pairs], axis=0)
        self.run.log(teacher_hinted_reward=hinted, teacher_plain_reward=plain)
        if not all(b.success for _, b in pairs):  # Otherwise no hint could help.
            self._gains = [*self._gains, float(hinted - plain)][-_PROBES:]
        if len(self._gains) == _PROBES and sum(self._gains) <= 0:
            self.run.warn(
                f"In its last {_PROBES} trials the teacher played no better with a hint than without. Freeze "
                "it with teacher.decay=1, or teach it to read hints with sft.skill_share or "
                "sft.route_share."
            )

    def state(self) -> dict[str, Any]:
        return super().state() | {"gains": self._gains}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._gains = state.get("gains", [])
