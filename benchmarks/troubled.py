"""An environment and a reward that fail while a file says so. Worker processes import it without JAX."""

import os
import pathlib
import random
import string
import time

from agent_rl import Action, Episode, Start, Step, Task

FOLDER_VARIABLE = "AGENT_RL_TROUBLES"


def _meet(place: str) -> None:
    folder = pathlib.Path(os.environ[FOLDER_VARIABLE])
    if (folder / f"{place} raises").exists():
        raise ConnectionError(f"the {place} is down")
    if (folder / f"{place} hangs").exists():
        (folder / "hanging").touch()
        time.sleep(3600)


class Troubled:
    """One to three turns of random speed, each paid for the share of letters in the reply."""

    def tasks(self, split: str) -> list[Task]:
        return [Task(f"{split}{n}", {"number": n, "split": split}, "letters") for n in range(6)]

    def reset(self, task: Task) -> Start:
        self._turns, self._shares = 1 + task.data["number"] % 3, []
        return Start([{"role": "user", "content": task.id}])

    def step(self, action: Action) -> Step:
        _meet("environment")
        time.sleep(random.SystemRandom().expovariate(100))
        self._shares.append(sum(c in string.ascii_letters for c in action.text) / (len(action.text) + 1))
        completion = sum(self._shares) / self._turns
        return Step(
            "again", len(self._shares) == self._turns, success=completion > 0.5, completion=completion
        )

    def expert(self) -> Action:
        return Action("hello")


def reward(episode: Episode) -> float:
    _meet("reward")
    return episode.completion - 0.01 * len(episode.turns)
