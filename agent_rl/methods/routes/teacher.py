"""Our variant of Skill-SD: at each turn, the teacher is shown the best known route from that state."""

from collections.abc import Sequence
from typing import Any

from agent_rl import Episode, Task, UsageError
from agent_rl.config import Config
from agent_rl.methods import terms
from agent_rl.methods.opsd import Opsd
from agent_rl.methods.routes.memory import Move, Routes, replies, worded


class RouteSd(Opsd):
    """Unless the config says otherwise, the teacher is frozen at the warm start."""

    policy_weight, decay = 1.0, 1.0
    ignored = (*terms.SKILLS, "teacher.sync_every", "routes.imitation", "decision.")

    def __init__(self, config: Config):
        super().__init__(config)
        if config.teacher.acts:
            raise UsageError(
                "In route_sd the student acts, since a route depends on the state. Unset teacher.acts."
            )
        self._routes = Routes(config.routes.capacity)

    def start(self) -> None:
        super().start()
        if not self.config.teacher.term.startswith("exact_"):
            self.run.warn("route_sd gains much less from a sampled term. Set teacher.term=exact_forward_kl.")

    def hints(self, tasks: Sequence[Task]) -> list[str]:
        """They are known only once the group has played."""
        return [""] * len(tasks)

    def collect(self, step: int) -> list[list[Episode]]:
        """An episode's `teacher_text` is the route from its start."""
        groups = super().collect(step)
        self._routes.add(episode for group in groups for episode in group)
        for episode in (episode for group in groups for episode in group if episode.turns):
            route = self._routes.shortest(episode)[0]
            episode.teacher_text = route and self._skill(route) or None
        return groups

    def view(self) -> dict[str, Any]:
        routes: dict[int, list] = {}

        def context(episode: Episode, turn: int) -> Any:
            if id(episode) not in routes:
                routes[id(episode)] = self._routes.shortest(episode)
            if not (route := routes[id(episode)][turn]):
                return None
            if self.config.routes.teacher_sees == "history":
                return self._skill(route)
            return self._skill(route), _as_opening(episode, turn)

        return {"context": context}

    def state(self) -> dict[str, Any]:
        return super().state() | {"routes": self._routes.tasks}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._routes = Routes(self.config.routes.capacity, state["routes"])

    def _skill(self, route: Sequence[Move]) -> str:
        return self.run.fitted(worded(route))


def _as_opening(episode: Episode, turn: int) -> list[dict]:
    """The system's messages and what the turn answers, as if an episode began there."""
    before = episode.messages[: replies(episode)[turn]]
    last = max((at for at, message in enumerate(before) if message["role"] == "assistant"), default=None)
    if last is None:
        return before
    observation = "\n".join(message["content"] for message in before[last + 1 :])
    return [*(m for m in before[:last] if m["role"] == "system"), {"role": "user", "content": observation}]
