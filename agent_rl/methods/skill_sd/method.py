"""Skill-SD: GRPO, with a teacher that is the student shown a skill from earlier episodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from agent_rl import Batch, Episode, Task, UsageError
from agent_rl.config import SCRATCH, Config
from agent_rl.data.skills import Skill, key_of, read_skills, to_document
from agent_rl.methods.opsd import Opsd
from agent_rl.methods.skill_sd import bank
from agent_rl.methods.skill_sd.library import Library
from agent_rl.methods.skill_sd.writers import make_writer

WRITER = "skill writer"


class SkillSd(Opsd):
    policy_weight, teacher_weight = 1.0, 0.001
    ignored = (
        "routes.",
        "decision.",
    )

    def __init__(self, config: Config):
        skills, self.has_teacher = config.skills, not config.skills.in_student_prompt
        super().__init__(config)
        self._picked: list[Skill | None] = []
        if skills.pick == "episode" and (skills.in_student_prompt or config.teacher.acts):
            raise UsageError("Siblings that act on a skill share it. Set skills.pick=group.")
        if skills.writer == "endpoint" and not (config.endpoint.url and config.endpoint.model):
            raise UsageError("The endpoint skill writer needs endpoint.url and endpoint.model.")
        if skills.writer == "local":
            if (name := skills.writer_model or config.model.name) == SCRATCH:
                raise UsageError("A model from scratch cannot write skills. Name one in skills.writer_model.")
            self.models = {**self.models, WRITER: name}

    def start(self) -> None:
        super().start()
        fixed = read_skills(self.config.skills.file) if self.config.skills.file else []
        self._warn_if_none_recurs(fixed)
        self.library = Library(
            self.config.skills, make_writer(self.config, lambda: self.run.model(WRITER)), fixed
        )

    def hints(self, tasks: Sequence[Task]) -> list[str]:
        skills = self.library.pick(tasks) if self.config.skills.pick == "group" else [None] * len(tasks)
        self._picked += skills
        return [skill.text if skill else "" for skill in skills]

    def collect(self, step: int) -> list[list[Episode]]:
        """Each skill is credited with the mean reward of the episodes that it was picked for."""
        with self.run.timing("teacher"):
            self.run.log(**self.library.collect(step))
        self._picked = []
        parts = groups = super().collect(step)
        if self.config.skills.pick == "episode":
            parts = [[episode] for group in groups for episode in group]
            self._picked = self.library.pick([episode.task for (episode,) in parts])
            for (episode,), skill in zip(parts, self._picked, strict=True):
                episode.teacher_text = self.run.fitted(skill.text) if skill else None
        for part, skill in zip(parts, self._picked, strict=True):
            if skill and (rewards := [episode.reward for episode in part if self.has_outcome(episode)]):
                bank.credit(skill, float(np.mean(rewards)))
        self.run.log(skill_share=np.mean([bool(part[0].teacher_text) for part in parts]))
        return groups

    def review(self, batch: Batch, logp: np.ndarray, step: int) -> None:
        super().review(batch, logp, step)
        for group in batch.groups:
            self.library.summarise(group, step)

    def state(self) -> dict[str, Any]:
        return super().state() | {"skills": self.library.state()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.library.restore(state["skills"])

    def documents(self, state: dict[str, Any]) -> dict[str, dict[str, Any]]:
        return {"skills.json": to_document([Skill(**skill) for skill in state["skills"]["bank"]])}

    def close(self) -> None:
        if hasattr(self, "library"):
            self.library.close()

    def _warn_if_none_recurs(self, fixed: Sequence[Skill]) -> None:
        config, skills = self.config, self.config.skills
        ready, stream = {skill.key: 0 for skill in fixed}, self.run.order(self.run.tasks["train"], "tasks")
        for position in range(config.steps * config.rollout.tasks):
            key, step = key_of(stream[position], skills.per), position // config.rollout.tasks
            if ready.get(key, config.steps) <= step:
                return
            if skills.writer != "none":
                ready.setdefault(key, step + skills.delay + config.rollout.lag)
        if config.steps and skills.writer != "none":
            self.run.warn(
                f"No {skills.per} will recur in {config.steps} steps, so no skill will be used. Set "
                "skills.per=family, use fewer tasks, or train longer."
            )
        elif config.steps and fixed:
            self.run.warn(
                f"No skill in {skills.file} has the key of a training {skills.per}. Check skills.per."
            )
