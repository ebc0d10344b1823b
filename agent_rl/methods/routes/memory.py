"""What is kept of solved episodes. It knows only what the student did and saw, and no answer key."""

import collections
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from agent_rl import Episode
from agent_rl.data.skills import Skill
from agent_rl.methods.skill_sd import builtin

Move = dict[str, Any]
"""An action: its `text` as a workflow lists it, and the `tokens` that were sampled for it."""
SOLVED = ""
"""The state after the last action of a solved episode."""


def replies(episode: Episode) -> list[int]:
    """The place of each turn's reply among the messages."""
    places = [at for at, message in enumerate(episode.messages) if message["role"] == "assistant"]
    return places[len(places) - len(episode.turns) :]


def histories(episode: Episode) -> Iterator[list[int]]:
    """All the ids that each turn saw."""
    history: list[int] = []
    for turn in episode.turns:
        history = turn.context if turn.starts_segment else history + turn.context
        yield history
        history = history + turn.tokens


def moves(episode: Episode) -> list[Move]:
    pairs = zip(episode.turns, episode.exchanges(), strict=True)
    return [{"text": builtin.shown(action), "tokens": turn.tokens} for turn, (action, _) in pairs]


def worded(route: Sequence[Move]) -> str:
    """A route in the form of a skill."""
    return Skill("", "Solved.", "", ", ".join(move["text"] for move in route)).text


def states(episode: Episode) -> list[str]:
    """Of each turn. Where the environment gives no `state_key`, equal histories are equal states."""
    keys, history, start = [], hashlib.sha256(), 0
    for turn, place in zip(episode.turns, replies(episode), strict=True):
        history.update(json.dumps(episode.messages[start:place]).encode())
        known = None if turn.state_key is None else hashlib.sha256(json.dumps(turn.state_key).encode())
        keys.append((known or history).hexdigest()[:16])
        start = place
    return keys


class Recent:
    """A list for each task, with `capacity` items in all. The task that was used longest ago goes first."""

    def __init__(self, capacity: int, tasks: dict[str, list] | None = None):
        self.capacity, self.tasks = capacity, dict(tasks or {})

    def put(self, task: str, items: list) -> None:
        self.tasks.pop(task, None)
        if items:
            self.tasks[task] = items[-self.capacity :]

    def trim(self) -> None:
        """It is called before a step adds its own, so that siblings always see each other's."""
        total = sum(map(len, self.tasks.values()))
        while total > self.capacity:
            total -= len(self.tasks.pop(next(iter(self.tasks))))


class Routes(Recent):
    """Each task's list has the transitions of its solved episodes, as `[state, next state, move]`."""

    def add(self, episodes: Iterable[Episode]) -> None:
        self.trim()
        for episode in episodes:
            edges = {(edge[0], edge[1]): edge for edge in self.tasks.get(episode.task.id, ())}
            if episode.success and episode.turns and not episode.failed:
                keys = states(episode)
                for state, after, move in zip(keys, [*keys[1:], SOLVED], moves(episode), strict=True):
                    known = edges.get((state, after))
                    if state != after and not (known and len(known[2]["tokens"]) <= len(move["tokens"])):
                        edges[state, after] = [state, after, move]
            self.put(episode.task.id, [*edges.values()])

    def shortest(self, episode: Episode) -> list[list[Move] | None]:
        """For each turn, the fewest kept moves that lead from its state to success."""
        arrivals = collections.defaultdict(list)
        for state, after, move in self.tasks.get(episode.task.id, ()):
            arrivals[after].append((state, move))
        routes: dict[str, list[Move]] = {SOLVED: []}
        queue = collections.deque([SOLVED])
        while queue:
            after = queue.popleft()
            for state, move in arrivals[after]:
                if state not in routes:
                    routes[state] = [move, *routes[after]]
                    queue.append(state)
        return [routes.get(state) for state in states(episode)]
