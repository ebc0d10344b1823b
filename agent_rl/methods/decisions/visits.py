"""Collects the states that the harness visits, in rounds, and keeps them in the run folder."""

import collections
import functools
from collections.abc import Callable, Sequence

from agent_rl import hosts, seeds
from agent_rl.data import decision_records, storage
from agent_rl.data.runs import StoredRun, episode_files
from agent_rl.episode import Decision, Episode
from agent_rl.errors import UsageError
from agent_rl.methods.decisions.chooser_policy import Cast, decisions_of
from agent_rl.methods.decisions.knockout import Score
from agent_rl.methods.decisions.mistakes import Mistake, Script, mine
from agent_rl.methods.decisions.rollout import DecisionRollout
from agent_rl.rollout.policies import Job
from agent_rl.runs.store import folder
from agent_rl.runs.tasks import Stream

FOLDER = "decisions"


class Store:
    """A run's `decisions/`. What cost executor calls is read from there after a restart."""

    def __init__(self, run: folder.RunFolder):
        self._run = run

    def read(self, name: str) -> list[Decision] | None:
        """All hosts look before any goes on, or a slow one would find what the first has written since."""
        path = self._run.path / FOLDER / f"{name}.jsonl"
        return decision_records.read(path) if all(hosts.gather(path.exists())) else None

    def write(self, name: str, decisions: Sequence[Decision]) -> None:
        path = self._run.path / FOLDER / f"{name}.jsonl"
        if decisions:
            self._run.write(lambda: storage.replace(path, "".join(map(decision_records.to_line, decisions))))


def earlier_mistakes(sources: Sequence[str]) -> collections.Counter[Mistake]:
    """Of files of decisions and of runs. A run's test is left out."""
    mistakes = collections.Counter[Mistake]()
    for source in sources:
        if not folder.is_run(path := storage.absolute(source)):
            mistakes += mine(decision_records.read(source, needs=()))
            continue
        if not folder.read_config(path).decides:
            raise UsageError(f"{source} is no run of a decision method, so it has no decisions to mine.")
        for file in sorted((path / FOLDER).glob("train-*.jsonl")):
            mistakes += mine(decision_records.read(file))
        run = StoredRun(path)
        for batch in episode_files(path):
            if batch.split != "test":
                mistakes += mine(decisions_of([episode for _, episode in run.episodes(batch)]))
    return mistakes


def visit(
    rollout: DecisionRollout, jobs: Sequence[Job], score: Score | None, mistakes: collections.Counter[Mistake]
) -> list[Episode]:
    """Plays for the record. The gate is open, so that the chooser meets what its own answers lead to."""
    config = rollout.config.decision
    if config.collect == "demonstrations":
        return rollout.play(jobs, Cast(), flawless=True)
    return rollout.play(jobs, Cast(score, script=Script(mistakes, config.replay_rate) if mistakes else None))


def summary(decisions: Sequence[Decision]) -> str:
    def share(values: Sequence[bool]) -> str:
        return f"{sum(values) / len(values):.1%}"

    tasks, parts = len({decision.task_id for decision in decisions}), []
    parts.append(f"{share([d.after_mistake for d in decisions])} follow a mistake")
    parts.append(f"{share([bool(d.teacher) for d in decisions])} have a teacher's probabilities")
    if any(labelled := [d.label_source == "model-labelled" for d in decisions]):
        parts.append(f"{share(labelled)} are model-labelled")
    return f"{len(decisions):,} decisions of {tasks:,} tasks: {', '.join(parts)}"


class Visits:
    """The supervised stage's data. The executor leads the first round, and the chooser the others."""

    def __init__(self, rollout: DecisionRollout, store: Store, say: Callable[[str], None]):
        self._rollout, self._store, self._say, self._config = rollout, store, say, rollout.config.decision
        self._earlier = earlier_mistakes(self._config.mistakes)
        self._tasks = Stream(
            rollout.envs.tasks["train"],
            seeds.derive(rollout.config.seed, "visits"),
            rollout.config.env.shuffle,
        )
        self._rounds: list[list[Decision]] = []
        self._data = self._given(self._config.data) if self._config.data else None

    @functools.cached_property
    def first(self) -> list[Decision]:
        """It needs no model, so a vocabulary from scratch can be trained on it."""
        return self._store.read("train-1") or self._collect(0, None)

    def round_at(self, step: int) -> int:
        """The round, from 0, that is the latest at a supervised step."""
        return (
            0 if self._config.data else min((step - 1) // self._config.round_steps, self._config.rounds - 1)
        )

    def until(self, last: int, score: Callable[[], Score]) -> list[Decision]:
        """The decisions of all rounds up to `last`. The run folder must have begun."""
        while (number := len(self._rounds)) <= last:
            name = f"train-{number + 1}"
            if not (decisions := self._store.read(name)):
                decisions = self._collect(number, score()) if number else self.first
                self._store.write(name, decisions)
                self._say(f"Round {number + 1} has {summary(decisions)}.")
            self._rounds.append(decisions)
        return [decision for decisions in self._rounds[: last + 1] for decision in decisions]

    def _given(self, name: str) -> list[Decision]:
        decisions, tasks = decision_records.read(name), self._rollout.envs.tasks
        held_out = {task.id for task in (*tasks["validation"], *tasks["test"])} - {
            t.id for t in tasks["train"]
        }
        if seen := next((d.task_id for d in decisions if d.task_id in held_out), None):
            raise UsageError(f"{name} holds the held-out task {seen!r}. Train on training tasks only.")
        return decisions

    def _collect(self, number: int, score: Score | None) -> list[Decision]:
        decisions = self._data or self._play(number, score)
        self._rollout.teach(decisions)
        return decisions

    def _play(self, number: int, score: Score | None) -> list[Decision]:
        config, wanted = self._rollout.config, self._config.states
        mistakes = sum(map(mine, self._rounds), self._earlier)
        decisions: list[Decision] = []
        position = number * wanted
        while len(decisions) < wanted:
            positions = range(position, position + min(config.rollout.concurrency, wanted))
            position = positions.stop
            jobs = [
                Job(
                    self._tasks[at],
                    at,
                    seeds.derive(config.seed, "visit", at),
                    self._config.collect_temperature,
                    at,
                )
                for at in positions
            ]
            if not (found := decisions_of(visit(self._rollout, jobs, score, mistakes))):
                raise UsageError(
                    f"No decision of {len(jobs)} training tasks has a gold answer. Check gold()."
                )
            decisions += found
        return decisions[:wanted]
