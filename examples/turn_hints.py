"""GRPO with a teacher that is shown something new at each turn: what the action is about to lead to.

    agent-rl train --config=tiny --workdir=runs/hints --config.method=examples.turn_hints:TurnHints

The teacher is the student as it was when the stage began. It scores the student's own tokens, and the history
before each turn is computed once, however many turns there are.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from agent_rl import Batch, Episode, Method, advantages, losses, make_batch


class TurnHints(Method):
    @dataclasses.dataclass(frozen=True)
    class Keys:
        weight: float = 0.01
        """Of the teacher's term."""

    snapshots = ("teacher",)
    has_teacher = True

    @property
    def hint_tokens(self) -> int:
        return self.config.teacher.max_hint_tokens

    def hindsight(self, episode: Episode, turn: int) -> str | None:
        """The answer to this turn's action. A turn that got none is not graded."""
        _, observations = list(episode.exchanges())[turn]
        answer = " ".join(observations).strip()
        return self.run.fitted(f"Your next action will be answered with: {answer}") if answer else None

    def label(self, groups: list[list[Episode]], step: int) -> Batch:
        batch = make_batch(groups, advantages.group_relative)
        scores = self.run.score(self.run.model("teacher"), batch, context=self.hindsight)
        self.run.log(graded_share=np.mean(~np.isnan(scores)))
        return batch.replace(teacher_logp=scores)

    def loss(self, tokens: losses.Tokens):
        own = losses.clipped_policy_gradient(tokens.logp, tokens.old_logp, tokens.advantage)
        taught = losses.reverse_kl(tokens.logp, tokens.old_logp, tokens.teacher_logp)
        return own + self.keys.weight * jnp.where(tokens.graded, taught, 0)
