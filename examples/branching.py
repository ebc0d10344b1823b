"""GRPO that also plays further siblings from the middle of an episode, in any environment.

    agent-rl train --config=tiny --workdir=runs/branching \
        --config.method=examples.branching:Branching --config.method_kwargs.siblings=4

The branches of an episode form a group of their own. They share all that came before, so their advantages
say which of the later actions were good.
"""

import dataclasses

from agent_rl import End, Episode, Task
from agent_rl.methods import Grpo


def cut(episode: Episode, turn: int) -> Task:
    """The episode's task, with its first turns as a prefix, which an environment replays."""
    replies = [at for at, message in enumerate(episode.messages) if message["role"] == "assistant"]
    own = replies[-len(episode.turns) :]
    return dataclasses.replace(
        episode.task, prefix=episode.task.prefix + episode.messages[own[0] : own[turn]]
    )


class Branching(Grpo):
    @dataclasses.dataclass(frozen=True)
    class Keys:
        siblings: int = 4
        """Episodes that are played from each cut."""

    played = 0

    def collect(self, step: int) -> list[list[Episode]]:
        groups, tasks = super().collect(step), []
        for group in groups:
            if long := [episode for episode in group if len(episode.turns) > 1 and not episode.failed]:
                worst = min(long, key=lambda episode: episode.reward)
                tasks.append(cut(worst, len(worst.turns) // 2))
        # An environment with chance in it may answer the replay otherwise. That branch has no outcome.
        played = self.run.roll_out(tasks, step, group_size=self.keys.siblings)
        branches = [kept for group in played if (kept := [e for e in group if e.end != End.DIVERGED])]
        self.played += sum(map(len, branches))
        self.run.log(branches=len(branches), branch_episodes_so_far=self.played)
        return groups + branches

    def state(self) -> dict:
        return super().state() | {"played": self.played}

    def restore(self, state: dict) -> None:
        super().restore(state)
        self.played = state["played"]
