"""Lessons from episodes played now. GRPO, OPD, OPSD and Skill-SD differ in who acts and who teaches."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from agent_rl import seeds
from agent_rl.analysis.intervals import Interval, clustered_mean
from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.episode import Episode, Task
from agent_rl.learning.batch import Batch
from agent_rl.learning.speed import Meter
from agent_rl.learning.update import Weights
from agent_rl.methods import credit, hints
from agent_rl.methods.skill_sd import bank, measures
from agent_rl.methods.skill_sd.library import Library
from agent_rl.methods.skill_sd.skill import Skill
from agent_rl.model import Model
from agent_rl.rollout.environments import Environments
from agent_rl.rollout.outages import broke
from agent_rl.rollout.policies import Job
from agent_rl.runs import actor, metrics
from agent_rl.runs.learner import Learner, Lesson, snapshots
from agent_rl.runs.tasks import Stream

_TASKS_TRIED = 8
"""A run stops once a step has played this many tasks and every episode broke."""


@dataclasses.dataclass(frozen=True)
class Group:
    """The siblings of one task, and what their teacher sees."""

    episodes: list[Episode]
    skill: Skill | None
    hint: str
    flat: bool


def task_stream(config: Config, envs: Environments) -> Stream[Task]:
    return Stream(envs.tasks["train"], seeds.derive(config.seed, "tasks"), config.env.shuffle)


class OnPolicy:
    """`teacher` is OPD's frozen model, and `library` holds Skill-SD's skills."""

    def __init__(
        self,
        config: Config,
        envs: Environments,
        chat: Chat,
        learner: Learner,
        teacher: Model | None,
        library: Library | None,
    ):
        self._config, self._envs, self._chat, self._learner = config, envs, chat, learner
        self._frozen_teacher, self._library = teacher, library
        self._tasks, self._advantage = (
            task_stream(config, envs),
            credit.advantage_function(config.grpo.advantage),
        )
        self._position = 0
        self._lifts: list[float] = []
        self._groups: list[Group] = []
        self._skills_row: dict[str, Any] = {}
        self.snapshots = snapshots(config)

    def lesson(self, step: int, meter: Meter) -> Lesson:
        config, learner = self._config, self._learner
        every = config.teacher.sync_every
        if "teacher" in self.snapshots and every and (step - 1) % every == 0:
            learner.snapshot("teacher")
        if self._library:
            with meter.timing("teacher"):
                self._skills_row = self._library.collect(step)
        self._groups = self._play(step, meter)

        batch = self._batch([episode for group in self._groups for episode in group.episodes])
        groups = [group for group in self._groups for _ in group.episodes]
        counted = [
            index
            for index, episode in enumerate(batch.episodes)
            if credit.has_outcome(episode, config) and not (config.rollout.refills and groups[index].flat)
        ]
        if config.policy_weight:
            credit.assign(batch, counted, self._advantage, config)
        weights = Weights(0.0, config.policy_weight, config.teacher_weight, config.kl_weight, 1.0)
        # Without weight the teacher only measures its lift, which is 0 in a flat group.
        graded = [i for i in counted if self._teaches(groups[i]) and (weights.teacher or not groups[i].flat)]
        everywhere = config.kl_weight or config.losses
        trained = [i for i in counted if everywhere or i in graded or batch.advantage[batch.spans[i]].any()]
        lesson = Lesson(batch, weights, config.rollout.temperature, counted, trained)

        with meter.timing("teacher"):
            self._grade(lesson, graded, meter)
            if config.kl_weight:
                self._refer(lesson, meter)
        return lesson

    def review(self, lesson: Lesson, before: np.ndarray, step: int) -> dict[str, Any]:
        """Credits the skills, asks for new ones, and returns the step's metrics."""
        config, batch = self._config, lesson.batch
        gaps = batch.teacher_logp - before
        for turn, span in batch.turns(lesson.trained):
            if batch.graded[span].all() and np.isfinite(gaps[span]).all():
                turn.teacher_gaps = np.round(gaps[span].astype(float), 4).tolist()
        for number, group in enumerate(self._groups):
            members = [index for index in lesson.counted if index // config.rollout.group_size == number]
            rewards = [episode.reward for episode in group.episodes if credit.has_outcome(episode, config)]
            if self._teaches(group) and not config.teacher.acts:
                lift = 0.0 if group.flat else measures.lift(rewards, [gaps[batch.spans[i]] for i in members])
                self._lifts = [*self._lifts, float(np.nan_to_num(lift))][-config.skills.lift_window :]
            if group.skill and rewards:
                bank.credit(group.skill, float(np.mean(rewards)))
            if self._library:
                self._library.summarise(group.episodes, step)

        row = metrics.of_episodes(batch.episodes) | metrics.of_tokens(batch, before)
        row["flat_groups"] = float(np.mean([group.flat for group in self._groups]))
        if self._library:
            row |= self._skills_row | {"skill_share": float(np.mean([bool(g.hint) for g in self._groups]))}
        if config.has_teacher:
            row["teacher_lift"], row["teacher_lift_interval"] = self._pooled_lift()
            row["teacher_weight"] = lesson.weights.teacher
        return row

    def state(self) -> dict[str, Any]:
        return {
            "position": self._position,
            "lifts": self._lifts,
            "skills": self._library and self._library.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._position, self._lifts = state["position"], state["lifts"]
        if self._library:
            self._library.restore(state["skills"])

    def _teacher(self) -> Model:
        return self._frozen_teacher or self._learner.model(self._learner.state.get("teacher"))

    def _teaches(self, group: Group) -> bool:
        """A student with no hint has nothing to teach itself."""
        return self._config.has_teacher and bool(group.hint or self._frozen_teacher)

    def _pooled_lift(self) -> tuple[float | None, Interval | None]:
        return clustered_mean([[lift] for lift in self._lifts]) if self._lifts else (None, None)

    def _play(self, step: int, meter: Meter) -> list[Group]:
        """The step's groups, with further ones if all broke, and with `rollout.refills` for flat ones."""
        tasks, groups = self._config.rollout.tasks, list[Group]()
        while all(broke(episode) for group in groups for episode in group.episodes):
            groups += self._play_tasks(tasks, step, meter, spare=len(groups) + tasks < _TASKS_TRIED)
        for _ in range(self._config.rollout.refills):
            if missing := tasks - sum(not group.flat for group in groups):
                groups += self._play_tasks(missing, step, meter, spare=True)
        return groups

    def _play_tasks(self, count: int, step: int, meter: Meter, spare: bool) -> list[Group]:
        config, size = self._config, self._config.rollout.group_size
        positions = range(self._position, self._position + count)
        self._position += count
        tasks = [self._tasks[position] for position in positions]
        skills = self._library.pick(tasks) if self._library else [None] * len(tasks)
        texts = [
            hints.fitted(
                (task.privileged if config.method == "opsd" else skill and skill.text) or "",
                self._chat,
                config,
            )
            for task, skill in zip(tasks, skills, strict=True)
        ]
        jobs = [
            Job(
                task,
                sibling,
                seeds.derive(config.seed, "rollout", step, positions[group], task.id, sibling),
                config.rollout.temperature,
                group,
                texts[group] if hints.shown_to_actor(config) else "",
            )
            for group, task in enumerate(tasks)
            for sibling in range(size)
        ]
        episodes = self._episodes(jobs, step, meter, spare)
        groups = []
        for number, (skill, text) in enumerate(zip(skills, texts, strict=True)):
            siblings = episodes[number * size : (number + 1) * size]
            for episode in siblings:
                episode.teacher_text = text or None
            groups.append(Group(siblings, skill, text, credit.is_flat(siblings, config)))
        return groups

    def _episodes(self, jobs: Sequence[Job], step: int, meter: Meter, spare: bool) -> list[Episode]:
        model = self._teacher() if self._config.teacher.acts else self._learner.model()
        return actor.play(self._envs, jobs, model, self._chat, self._config, meter, spare)

    def _batch(self, episodes: Sequence[Episode]) -> Batch:
        return Batch(episodes)

    def _refer(self, lesson: Lesson, meter: Meter) -> None:
        """The weights that the stage began with score the actions."""
        reference = self._learner.model(self._learner.state["reference"])
        lesson.batch.reference_logp = self._learner.score(reference, lesson, lesson.trained, meter)

    def _grade(self, lesson: Lesson, graded: Sequence[int], meter: Meter) -> None:
        """The teacher scores the episodes' own tokens, with its hint put before the prompt."""
        batch, acts = lesson.batch, self._config.teacher.acts

        def hinted(episode: Episode, context: list[int]) -> list[int]:
            return self._chat.hinted(context, episode.teacher_text or "")

        scored = (lesson.trained or lesson.counted[:1]) if acts else graded
        batch.teacher_logp = self._learner.score(self._teacher(), lesson, scored, meter, hinted)
        for index in graded:
            batch.graded[batch.spans[index]] = True
        if acts:
            batch.old_logp = batch.teacher_logp.copy()
