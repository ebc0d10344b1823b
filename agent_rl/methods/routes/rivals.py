"""Two methods that reuse solved episodes with no teacher. Both add imitation to GRPO."""

from typing import Any

from agent_rl import Batch, Episode, Turn, make_batch
from agent_rl.config import Config
from agent_rl.methods import terms
from agent_rl.methods.grpo import Groups, Grpo
from agent_rl.methods.routes.memory import Recent, Routes, histories


class _Imitates(Grpo):
    """A target has the advantage `routes.imitation`. At a ratio of 1, that gives a likelihood's gradient."""

    ignored = (*terms.TEACHING, *terms.SKILLS, "routes.teacher_sees", "decision.")
    memory: Recent

    def targets(self, groups: Groups) -> list[Episode]:
        """Remembers the groups, and returns the episodes to imitate."""
        raise NotImplementedError

    def label(self, groups: Groups, step: int) -> Batch:
        played = super().label(groups, step)
        targets, counted = self.targets(groups), {id(played.episodes[at]) for at in played.counted}
        counted |= set(map(id, targets))
        batch = make_batch([*played.groups, *([t] for t in targets)], keep=lambda e: id(e) in counted)
        for episode, original in zip(batch.episodes, played.episodes, strict=False):
            episode.advantage = original.advantage
        added = batch.length - played.length
        self.run.log(imitated_tokens=added)
        fills = {"advantage": self.config.routes.imitation, "reference_logp": float("nan")}
        return batch.replace(**{key: [*played.signals[key], *[fill] * added] for key, fill in fills.items()})

    def state(self) -> dict[str, Any]:
        return super().state() | {"memory": self.memory.tasks}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.memory.tasks = state["memory"]


class Replay(_Imitates):
    """Imitates each task's best solved episode so far: that with the most reward, in the fewest turns."""

    def __init__(self, config: Config):
        super().__init__(config)
        self.memory = Recent(config.routes.capacity)

    def targets(self, groups: Groups) -> list[Episode]:
        self.memory.trim()
        found = []
        for group in groups:
            task = group[0].task
            key = f"{task.id} {task.prefix or ''}"
            solved = [e for e in group if e.success and e.turns and not e.failed]
            known = [self.memory.tasks[key]] if key in self.memory.tasks else []
            known += [[[e.reward, t.context, t.starts_segment, t.tokens] for t in e.turns] for e in solved]
            best = min(known, key=lambda turns: (-turns[0][0], len(turns)), default=[])
            self.memory.put(key, best if len(best) <= self.memory.capacity else [])
            turns = [
                Turn(context=context, starts_segment=starts, tokens=ids) for _, context, starts, ids in best
            ]
            found += [Episode(task, turns=turns)] * bool(turns)
        return found


class RouteLabels(_Imitates):
    """At each of the student's turns, imitates the next action of the best known route from that state."""

    memory: Routes

    def __init__(self, config: Config):
        super().__init__(config)
        self.memory = Routes(config.routes.capacity)

    def targets(self, groups: Groups) -> list[Episode]:
        episodes = [episode for group in groups for episode in group if self.has_outcome(episode)]
        self.memory.add(episodes)
        found = []
        for episode in episodes:
            labels = [
                Turn(context=history, starts_segment=True, tokens=route[0]["tokens"])
                for history, route in zip(histories(episode), self.memory.shortest(episode), strict=True)
                if route
            ]
            found += [Episode(episode.task, turns=labels)] * bool(labels)
        labelled, turns = (sum(len(episode.turns) for episode in some) for some in (found, episodes))
        self.run.log(graded_share=labelled / max(1, turns))
        return found
