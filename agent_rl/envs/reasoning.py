"""An adapter for reasoning-gym's generated questions."""

import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from agent_rl.envs import adapting
from agent_rl.envs.generators import OwnGenerators
from agent_rl.envs.protocol import Start, Step
from agent_rl.episode import Action, Task
from agent_rl.errors import UsageError, missing_extra, unknown

_INSTRUCTIONS = "Put your final answer between <answer> and </answer>."
_REPEATS = 1000
"""So many repeated questions in a row show that a generator has no new ones."""


@functools.cache
def _dataset(name: str, kwargs: str) -> Any:
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError as error:
        raise missing_extra(f"reasoning-gym ({error})", "reasoning-gym") from error
    if name not in DATASETS:
        raise unknown("reasoning-gym data set", name, DATASETS)
    try:
        with OwnGenerators(0):
            return create_dataset(name, **{"seed": 0, **json.loads(kwargs)})
    except (TypeError, ValueError, AssertionError) as error:
        raise UsageError(f"reasoning-gym refuses these kwargs for {name}: {error}") from error


def _entry(dataset: Any, index: int) -> dict[str, Any]:
    with OwnGenerators(index):  # A few generators draw from the global ones.
        return dataset[index]


class ReasoningGym:
    """One reply to each question, scored by reasoning-gym.

    Args:
        name: The data set, such as `chain_sum`.
        kwargs: Its own settings, such as `max_digits` or `seed`.
        instructions: A system message.
        train_size, validation_size, test_size: How many different questions each split has, at most.
    """

    def __init__(
        self,
        name: str,
        kwargs: Mapping[str, Any] | None = None,
        instructions: str | None = _INSTRUCTIONS,
        train_size: int = 1000,
        validation_size: int = 64,
        test_size: int = 128,
    ) -> None:
        self._name, self._instructions = name, instructions
        self._dataset = _dataset(name, json.dumps(kwargs or {}))
        self._sizes = {"test": test_size, "validation": validation_size, "train": train_size}
        for split, size in self._sizes.items():
            adapting.check_count(f"{split}_size", size)

    def tasks(self, split: str) -> list[Task]:
        """Generators repeat themselves, so each new question goes to the first split that has room."""
        if split not in self._sizes:
            raise unknown("split", split, self._sizes)
        start = sum([*self._sizes.values()][: [*self._sizes].index(split)])
        found: dict[str, Task] = {}
        index = last_new = 0
        while len(found) < start + self._sizes[split] and index - last_new < _REPEATS:
            entry = _entry(self._dataset, index)
            if (question := entry["question"]) not in found:
                data = {"question": question, "index": index}
                answer = None if entry["answer"] is None else f"The answer is {entry['answer']}"
                id = hashlib.sha256(question.encode()).hexdigest()[:12]
                found[question], last_new = Task(id, data, self._name, answer), index
            index += 1
        if len(found) <= start and self._sizes[split]:
            raise UsageError(
                f"{self._name} gave only {len(found)} different questions, and none is left for {split}. "
                "Lower test_size and validation_size, or widen its kwargs."
            )
        return [*found.values()][start:]

    def reset(self, task: Task) -> Start:
        self._entry = _entry(self._dataset, int(task.data["index"]))  # Its metadata need not be JSON.
        if self._entry["question"] != task.data["question"]:
            raise UsageError(
                f"{self._name} no longer gives the question of task {task.id!r}. If its generator does not "
                "repeat between processes, set PYTHONHASHSEED."
            )
        return adapting.opening(self._instructions, task.data["question"], [])

    def step(self, action: Action) -> Step:
        """The scorers want a bare answer: what the last answer tags hold, or else the whole reply."""
        from reasoning_gym.utils import extract_answer

        answer = extract_answer(action.text)
        score = float(
            self._dataset.score_answer(action.text.strip() if answer is None else answer, self._entry)
        )
        return adapting.Score(1.0).step("", score, True, {})

    def expert(self) -> Action:
        """Where a question has many right answers, reasoning-gym may name none."""
        return Action(
            f"<answer>{self._entry['answer']}</answer>" if self._entry["answer"] is not None else ""
        )
