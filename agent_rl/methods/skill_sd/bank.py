"""The skills of each task or family, and the bandit that picks among them."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

from agent_rl.data.skills import Skill


class Bank:
    """Keeps the latest `capacity` written skills of each key, beside any that came from a file."""

    def __init__(self, capacity: int, skills: Iterable[Skill] = ()):
        self._capacity = capacity
        self._skills: dict[str, dict[str, Skill]] = {}  # By key and text, the newest last.
        self._written: dict[str, collections.OrderedDict[str, None]] = {}  # The texts of those that expire.
        for skill in skills:
            self.add(skill)

    def __iter__(self) -> Iterator[Skill]:
        return (skill for skills in self._skills.values() for skill in skills.values())

    def add(self, skill: Skill) -> None:
        """A skill that is there already keeps its record, and counts as new."""
        skills, text = self._skills.setdefault(skill.key, {}), skill.text
        written = self._written.setdefault(skill.key, collections.OrderedDict())
        if twin := skills.pop(text, None):
            written.pop(text, None)
            twin.step = twin.step and skill.step
        skills[text] = twin or skill
        if skills[text].step:
            written[text] = None
        # Age decides, since the student never saw a skill and its reward says little about it.
        if len(written) > self._capacity:
            del skills[written.popitem(last=False)[0]]

    def pick(self, keys: Sequence[str]) -> list[Skill | None]:
        """For each key, an untried skill or else the one with the highest mean + √(2·ln N / n)."""
        picked: collections.Counter[int] = collections.Counter()  # Uses whose payoff is not in yet.

        def best(skills: list[Skill]) -> Skill:
            uses = [skill.uses + picked[id(skill)] for skill in skills]
            total = sum(uses)
            bounds = [
                skill.mean_reward + math.sqrt(2 * math.log(total) / count) if count else math.inf
                for skill, count in zip(skills, uses, strict=True)
            ]
            choice = skills[max(range(len(skills)), key=lambda index: (bounds[index], index))]
            picked[id(choice)] += 1
            return choice

        return [best(list(self._skills[key].values())) if key in self._skills else None for key in keys]


def credit(skill: Skill, payoff: float) -> None:
    skill.uses += 1
    skill.mean_reward += (payoff - skill.mean_reward) / skill.uses
