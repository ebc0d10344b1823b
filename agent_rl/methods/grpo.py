"""GRPO: each episode is pushed toward or away by its reward beside those of its siblings."""

from collections.abc import Callable, Sequence

import numpy as np

from agent_rl import Batch, End, Episode, Method, Task, UsageError, advantages, make_batch, plugins
from agent_rl.config import Config
from agent_rl.errors import unknown
from agent_rl.losses import LossWeights, Mixture
from agent_rl.methods import terms
from agent_rl.methods.skill_sd import builtin

Groups = Sequence[Sequence[Episode]]
_TASKS_TRIED = 8
"""A run stops once a step has played this many tasks and every episode broke."""
_ADVANTAGES = ("group_relative", "centered", "leave_one_out")


class Grpo(Method):
    """The defaults below hold where the config's `grpo` keys are unset."""

    policy_weight, step_weight, kl_weight, teacher_weight = 1.0, 0.0, 0.0, 0.0
    snapshots: Sequence[str]
    ignored: tuple[str, ...] = (*terms.TEACHING, *terms.SKILLS, "routes.", "decision.")

    def __init__(self, config: Config):
        super().__init__(config)
        grpo, rollout = config.grpo, config.rollout
        self.policy_weight = self.policy_weight if grpo.weight is None else grpo.weight
        self.step_weight = self.step_weight if grpo.step_weight is None else grpo.step_weight
        self.kl_weight = self.kl_weight if grpo.kl is None else grpo.kl
        if self.kl_weight:
            self.snapshots = (*self.snapshots, "reference")
        if ":" not in grpo.advantage and grpo.advantage not in _ADVANTAGES:
            raise unknown("grpo.advantage", grpo.advantage, [*_ADVANTAGES, "module:function"])
        is_own = ":" in grpo.advantage
        function = (
            plugins.load(grpo.advantage, "advantage") if is_own else getattr(advantages, grpo.advantage)
        )
        self.advantages: Callable | None = function if self.policy_weight else None
        if rollout.group_size < 2 and (rollout.refills or (self.advantages and not is_own)):
            raise UsageError(
                "rollout.group_size must be at least 2: an episode's advantage is relative to its siblings, "
                "and a group of one is always flat."
            )
        if config.teacher.acts and not self.has_teacher:
            raise UsageError(
                "teacher.acts needs a teacher: the method opd, opsd, or skill_sd without "
                "skills.in_student_prompt."
            )

    @property
    def loss(self) -> Mixture:
        weights = LossWeights(0.0, self.policy_weight, self.teacher_weight, self.kl_weight)
        return terms.mixture(
            self.config, weights._replace(entropy=self.config.grpo.entropy), self.has_teacher
        )

    def start(self) -> None:
        config = self.config
        updates = config.optimizer.minibatches * config.optimizer.epochs
        if (
            config.grpo.objective != "clip"
            and updates == 1
            and not (config.teacher.acts or config.rollout.lag)
        ):
            self.run.warn(
                f"With one update a step, grpo.objective={config.grpo.objective} has the gradient of clip. "
                "Raise optimizer.minibatches or optimizer.epochs to make them differ."
            )

    def collect(self, step: int) -> list[list[Episode]]:
        """With further groups if all broke, and with `rollout.refills` for flat ones."""
        wanted, groups = self.config.rollout.tasks, list[list[Episode]]()
        while len(groups) < _TASKS_TRIED and all(
            e.failed and e.end != End.DIVERGED for g in groups for e in g
        ):
            groups += self.play(self.run.next_tasks(wanted), step)
        for _ in range(self.config.rollout.refills):
            if missing := wanted - sum(not self.is_flat(group) for group in groups):
                groups += self.play(self.run.next_tasks(missing), step)
        return groups

    def play(self, tasks: Sequence[Task], step: int) -> list[list[Episode]]:
        return self.run.roll_out(tasks, step)

    def label(self, groups: Groups, step: int) -> Batch:
        flat = list(map(self.is_flat, groups))
        self.run.log(flat_groups=np.mean(flat))
        replaced = {
            id(e) for at, g in enumerate(groups) if flat[at] and self.config.rollout.refills for e in g
        }
        batch = self.batch(groups, lambda episode: self.has_outcome(episode) and id(episode) not in replaced)
        if self.advantages and self.config.grpo.invalid_penalty:
            batch = batch.replace(advantage=self._penalised(batch, self.advantages))
        if self.advantages and self.step_weight:
            batch = batch.replace(advantage=batch.advantage + self._step_advantages(batch))
        return self.refer(batch) if self.kl_weight else batch

    def batch(self, groups: Groups, keep: Callable[[Episode], bool]) -> Batch:
        return make_batch(groups, self.advantages, keep=keep)

    def refer(self, batch: Batch) -> Batch:
        """The weights that the stage began with score the actions."""
        return batch.replace(reference_logp=self.run.score(self.run.model("reference"), batch))

    def has_outcome(self, episode: Episode) -> bool:
        """Whether an episode takes part in its group's baseline and in the loss."""
        is_masked = episode.capped and self.config.rollout.capped == "mask"
        return bool(episode.turns) and not episode.failed and not is_masked

    def is_flat(self, group: Sequence[Episode]) -> bool:
        rewards = [episode.reward for episode in group if self.has_outcome(episode)]
        return not (rewards and advantages.centered(rewards).any())

    def _penalised(self, batch: Batch, function: Callable) -> np.ndarray:
        """Each turn has its episode's reward, less its penalty, and is compared with all of its group's."""
        values: list = [0.0] * len(batch.episodes)
        for members in filter(None, batch.members()):
            episodes, penalty = [batch.episodes[at] for at in members], self.config.grpo.invalid_penalty
            rewards = [e.reward - penalty * erred for e in episodes for erred in builtin.erring_turns(e)]
            found = iter(function(np.array([rewards]))[0])
            for at, episode in zip(members, episodes, strict=True):
                values[at] = [next(found) for _ in episode.turns]
        return batch.per_token(values)

    def _step_advantages(self, batch: Batch) -> np.ndarray:
        values: list = [0.0] * len(batch.episodes)
        for members in batch.members():
            episodes = [batch.episodes[at] for at in members]
            states = [[turn.state_key for turn in episode.turns] for episode in episodes]
            found = advantages.step_relative(
                [*map(_turn_rewards, episodes)], states, self.config.grpo.discount
            )
            for at, turns in zip(members, found, strict=True):
                values[at] = self.step_weight * turns
        return batch.per_token(values)


def _turn_rewards(episode: Episode) -> list[float]:
    """Whatever of the episode's reward no turn earned comes with the last."""
    earned = [turn.reward or 0.0 for turn in episode.turns]
    earned[-1] += episode.reward - sum(earned)
    return earned
