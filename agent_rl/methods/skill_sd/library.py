"""The bank with its writer: episodes go in, and their skills join at a fixed later step."""

import concurrent.futures
import dataclasses
from collections.abc import Sequence
from typing import Any

from agent_rl import hosts, stopping
from agent_rl.config import SkillsConfig
from agent_rl.data.skills import FIELDS, Skill, key_of
from agent_rl.episode import Episode, Task, Turn
from agent_rl.errors import describe
from agent_rl.methods.skill_sd import measures
from agent_rl.methods.skill_sd.bank import Bank
from agent_rl.methods.skill_sd.writers import Writer


@dataclasses.dataclass(frozen=True)
class _Request:
    step: int
    episode: Episode
    future: concurrent.futures.Future


def for_writer(episode: Episode) -> Episode:
    """The transcript and the outcome. The task's data and privileged text may hold the answer key."""
    return dataclasses.replace(
        episode,
        task=Task(episode.task.id, family=episode.task.family),
        turns=[Turn(turn.reward, truncated=turn.truncated) for turn in episode.turns],
        teacher_text=None,
    )


class Library:
    """A slow, failing or babbling writer costs skills here, and nothing else."""

    def __init__(self, config: SkillsConfig, writer: Writer | None, fixed: Sequence[Skill]):
        self._config, self._writer = config, writer
        self.bank = Bank(config.capacity, fixed)
        self._pending: list[_Request] = []

    def pick(self, tasks: Sequence[Task]) -> list[Skill | None]:
        return self.bank.pick([key_of(task, self._config.per) for task in tasks])

    def summarise(self, group: Sequence[Episode], step: int) -> None:
        """Asks for skills from a group's best episode, then its worst, and so on."""
        wanted = (e for e in group if not e.failed and (e.success or not self._config.solved_only))
        ranked = sorted(wanted, key=lambda e: (-e.reward, len(e.turns)))
        for index in range(min(self._config.per_group, len(ranked))):
            self._submit(step, for_writer(ranked.pop(-(index % 2))))

    def collect(self, step: int) -> dict[str, Any]:
        """Adds the skills that are due at `step`, waiting up to the deadline. Returns metrics."""
        due = [request for request in self._pending if request.step + self._config.delay <= step]
        self._pending = self._pending[len(due) :]
        outcomes = []
        if due and self._writer:
            self._writer.flush()
            if hosts.is_first():
                with stopping.interruptible():
                    concurrent.futures.wait([request.future for request in due], self._config.deadline)
            outcomes = hosts.gather([self._outcome(request) for request in due])[0]
        faults: list[str] = []
        fidelities: list[tuple[float, float]] = []
        for request, outcome in zip(due, outcomes, strict=True):
            if isinstance(outcome, str):
                faults.append(outcome)
                continue
            skill = Skill.from_fields(key_of(request.episode.task, self._config.per), outcome, request.step)
            self.bank.add(skill)
            fidelities += filter(None, [measures.fidelity(skill, request.episode)])
        row: dict[str, Any] = {"skills": sum(1 for _ in self.bank), "skills_dropped": len(faults)}
        if faults:
            row["skill_fault"] = faults[0]
        for name, shares in zip(("offered", "made"), zip(*fidelities, strict=True), strict=False):
            row[f"skill_calls_{name}"] = sum(shares) / len(shares)
        return row

    def state(self) -> dict[str, Any]:
        pending = [
            {"step": request.step, "episode": request.episode.to_record()} for request in self._pending
        ]
        return {"bank": [dataclasses.asdict(skill) for skill in self.bank], "pending": pending}

    def restore(self, state: dict[str, Any]) -> None:
        self.bank = Bank(self._config.capacity, (Skill(**skill) for skill in state["bank"]))
        for request in state["pending"]:
            self._submit(request["step"], Episode.from_record(request["episode"]))

    def close(self) -> None:
        for request in self._pending:
            request.future.cancel()
        if self._writer:
            self._writer.close()

    def _submit(self, step: int, episode: Episode) -> None:
        if self._writer:
            self._pending.append(_Request(step, episode, self._writer.submit(episode)))

    def _outcome(self, request: _Request) -> dict[str, str] | str:
        """The skill's checked fields, or why there are none."""
        if request.future.cancel() or not request.future.done():
            return f"the writer missed skills.deadline ({self._config.deadline:g} s)"
        if error := request.future.exception():
            return f"the writer raised {describe(error)}"
        try:
            skill = Skill.from_fields("", request.future.result())
        except ValueError as error:
            return f"the skill was malformed: {error}"
        return {name: getattr(skill, name) for name in FIELDS}
