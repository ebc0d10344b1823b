"""On-policy distillation: a teacher scores the student's own tokens, and the student moves toward it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agent_rl import Batch, Episode, Model, Task, UsageError
from agent_rl.analysis.intervals import clustered_mean
from agent_rl.config import Config
from agent_rl.methods import terms
from agent_rl.methods.grpo import Groups, Grpo

_MAX_EXPONENT = 20.0


class Opd(Grpo):
    """The teacher is a frozen model."""

    policy_weight, teacher_weight, has_teacher = 0.0, 1.0, True
    models: Mapping[str, str]
    ignored: tuple[str, ...] = (
        *terms.SKILLS,
        "teacher.sync_every",
        "teacher.decay",
        "teacher.probe_every",
        "routes.",
        "decision.",
    )

    def __init__(self, config: Config):
        super().__init__(config)
        keys, self._lifts = config.teacher, list[float]()
        default = 0.01 if keys.term == "gated" else self.teacher_weight
        self.teacher_weight = self.has_teacher * (default if keys.weight is None else keys.weight)
        self.declare_teacher()

    def declare_teacher(self) -> None:
        if not self.config.teacher.model:
            raise UsageError("The method opd needs a teacher: set teacher.model.")
        self.models = {**self.models, "teacher": self.config.teacher.model}

    def teacher(self) -> Model:
        return self.run.model("teacher")

    def teaches(self, group: Sequence[Episode]) -> bool:
        return True

    def play(self, tasks: Sequence[Task], step: int) -> list[list[Episode]]:
        return self.run.roll_out(tasks, step, player=self.teacher() if self.config.teacher.acts else None)

    def label(self, groups: Groups, step: int) -> Batch:
        """Without weight the teacher only measures its lift, which is 0 in a flat group."""
        batch, acts = super().label(groups, step), self.config.teacher.acts
        graded = {
            at
            for group, members in zip(groups, batch.members(), strict=True)
            if self.teaches(group) and (self.teacher_weight or not self.is_flat(group))
            for at in members
        }
        options = self.view() | {"episodes": batch.counted if acts else sorted(graded)}
        if self.config.teacher.term.startswith("exact_") and self.has_teacher:
            kind, top_k = self.config.teacher.term.removeprefix("exact_"), self.config.teacher.top_k
            batch = self.run.teach(self.teacher(), batch, kind, top_k=top_k, **options)
        else:
            batch = batch.replace(teacher_logp=self.run.score(self.teacher(), batch, **options))
        logp, is_graded = (
            batch.teacher_logp,
            batch.per_token([at in graded for at in range(len(batch.spans))]),
        )
        batch = batch.replace(teacher_logp=np.where(is_graded, logp, np.nan))
        turns = [not np.isnan(batch.teacher_logp[span]).all() for _, span in batch.turns(batch.counted)]
        self.run.log(graded_share=sum(turns) / max(1, len(turns)))
        return batch.replace(old_logp=logp) if acts else batch

    def view(self) -> dict[str, Any]:
        """What the teacher is shown, as arguments of `score`."""
        return {"hint": lambda episode: episode.teacher_text}

    def review(self, batch: Batch, logp: np.ndarray, step: int) -> None:
        gaps, config = np.nan_to_num(batch.teacher_logp - logp), self.config
        for group, members in zip(batch.groups, batch.members(), strict=True):
            if self.teaches(group) and not config.teacher.acts:
                rewards = [batch.episodes[at].reward for at in members]
                value = (
                    0.0 if self.is_flat(group) else lift(rewards, [gaps[batch.spans[at]] for at in members])
                )
                self._lifts = [*self._lifts, float(np.nan_to_num(value))][-config.skills.lift_window :]
        if self.has_teacher:
            mean, interval = clustered_mean([[x] for x in self._lifts]) if self._lifts else (None, None)
            self.run.log(
                teacher_lift=mean, teacher_lift_interval=interval, teacher_weight=self.teacher_weight
            )

    def state(self) -> dict[str, Any]:
        return super().state() | {"lifts": self._lifts}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._lifts = state["lifts"]


def lift(rewards: Sequence[float], gaps: Sequence[np.ndarray]) -> float:
    """A group's covariance of reward with Σ(exp(q − o) − 1), from each episode's q − o.

    It estimates the slope of the expected reward as a little of the teacher is mixed into the student.
    """
    scores = np.array([np.expm1(np.minimum(gap, _MAX_EXPONENT), dtype=np.float64).sum() for gap in gaps])
    return float(np.cov(rewards, scores)[0, 1])
