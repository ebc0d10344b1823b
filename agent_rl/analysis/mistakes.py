"""Cuts tasks from looping episodes, so that an agent can start again where it got stuck."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator

from agent_rl.analysis.loops import find_loops
from agent_rl.data.logs.shapes import Position
from agent_rl.episode import Episode, Task
from agent_rl.versions import stamped


def cut(episode: Episode, same_observation: bool = False) -> Task | None:
    """The episode's task with all that the agent did before it first repeated itself in a loop or cycle."""
    messages = episode.messages
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not episode.turns:
        return None
    first = replies[-len(episode.turns)] - len(episode.task.prefix)  # Earlier replies are the prompt's.
    spans = find_loops(messages[first:], same_observation=same_observation).spans
    prefix = messages[first:][: min((span.fold for span in spans), default=0)]
    if not prefix or prefix[-1]["role"] == "assistant":
        return None
    return dataclasses.replace(episode.task, prefix=prefix)


class Cutter:
    """Gathers the lines of a task file from the episodes that pass through `watch`. Each is kept once."""

    def __init__(self, same_observation: bool):
        self._same_observation = same_observation
        self._seen: set[bytes] = set()
        self.lines: list[str] = []
        self.unnamed = 0
        """Looping episodes whose log does not say which task they were."""

    def watch(self, episodes: Iterable[Episode]) -> Iterator[Episode]:
        for episode in episodes:
            if task := cut(episode, self._same_observation):
                key = hashlib.sha256(json.dumps([task.id, task.prefix], sort_keys=True).encode()).digest()
                if isinstance(task.id, Position):
                    self.unnamed += 1
                elif key not in self._seen:
                    self._seen.add(key)
                    self.lines.append(json.dumps(stamped(vars(task))) + "\n")
            yield episode
