"""The policy in which a chooser takes the decisions that it can, and an executor writes the other actions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from agent_rl import seeds
from agent_rl.config import DecisionConfig
from agent_rl.envs.faults import ContractError
from agent_rl.envs.runners import Session
from agent_rl.episode import Action, Actor, Decision, Episode, Message, Tool, Turn
from agent_rl.methods.decisions.answer_key import AnswerKey, departs
from agent_rl.methods.decisions.calibration import Calibration
from agent_rl.methods.decisions.knockout import Score
from agent_rl.methods.decisions.menu import Menu, Question, Special
from agent_rl.methods.decisions.mistakes import Script
from agent_rl.rollout.policies import Agent, Asked, Job, Policy, PromptTooLong
from agent_rl.rollout.scheduler import Play
from agent_rl.sampling import Meanwhile, SampleFuture

UNGATED = Calibration(threshold=0.0)


@dataclasses.dataclass(frozen=True)
class Cast:
    """Who takes part beside the executor. By default nobody does."""

    score: Score | None = None
    """The chooser. It picks at its job's temperature."""
    calibration: Calibration = UNGATED
    shuffle: int | None = None
    """Seeds the order of the options. Siblings in one state get one order, and so share their prompt."""
    script: Script | None = None
    executor_labels: bool = True
    """Without an answer key, ask the executor in every turn for the gold action."""


class ChooserPolicy(Policy):
    """The questions that wait, in all episodes, are scored in one batch."""

    def __init__(self, executor: Policy, key: AnswerKey, config: DecisionConfig, cast: Cast):
        self.executor, self.key, self.config, self.cast = executor, key, config, cast
        self._waiting: list[tuple[Decision, SampleFuture]] = []

    def agent(self, job: Job, tools: Sequence[Tool], session: Session) -> Agent:
        if not tools:
            raise ContractError("a decision method needs tools to choose from, and reset gave none")
        return _HarnessAgent(self, job, tools, session)

    def submit(self, decision: Decision) -> SampleFuture:
        self._waiting.append((decision, SampleFuture()))
        return self._waiting[-1][1]

    def advance(self, meanwhile: Meanwhile | None = None) -> None:
        if not (self._waiting and self.cast.score):
            return self.executor.advance(meanwhile)
        (decisions, futures), self._waiting = zip(*self._waiting, strict=True), []
        for future, logits in zip(futures, self.cast.score(decisions), strict=True):
            future.set_result(logits)

    def settle(self, episode: Episode) -> None:
        """Counts the executor's calls, one for each action that it wrote, and the irreversible errors.

        An environment that reports those errors itself knows better: an action may be right without being
        gold. Where it gives no key for a state, the state's text stands in.
        """
        for turn in episode.turns:
            if turn.state_key is None and turn.decisions:
                turn.state_key = f"{seeds.derive(turn.decisions[0].state):016x}"
        episode.metrics["executor_calls"] = float(sum(turn.actor == "executor" for turn in episode.turns))
        if judged := [
            turn.irreversible_error for turn in episode.turns if turn.irreversible_error is not None
        ]:
            episode.metrics.setdefault("irreversible_errors", float(sum(judged)))


class _HarnessAgent(Agent):
    def __init__(self, harness: ChooserPolicy, job: Job, tools: Sequence[Tool], session: Session):
        self._harness, self._job, self._tools, self._session = harness, job, tools, session
        fixed = dataclasses.replace(job, temperature=harness.config.executor_temperature)
        self._executor = harness.executor.agent(fixed, tools, session)
        self._turns, self._erred = 0, bool(job.task.prefix)

    def act(
        self, messages: Sequence[Message], asked: Asked | None = None
    ) -> Play[tuple[Action, Turn] | None]:
        key, cast = self._harness.key, self._harness.cast
        menu = Menu(messages, self._tools, self._harness.config)
        random = seeds.generator(self._job.seed, "decisions", self._turns)
        written, gold = None, None
        if key:
            gold = yield from key.action(self._session, menu, self._job.task)
        elif cast.executor_labels:
            if (written := (yield from self._execute(messages))) is None:
                return None
            gold = written[0]

        turn, put = Turn(actor="script"), list[tuple[Question, Decision]]()
        action = cast.script.action(menu, gold, random) if cast.script and gold else None
        if action is None and cast.score:
            turn.actor = "chooser"
            action = yield from menu.assemble(
                lambda question: self._ask(menu, question, random, put), self._harness.config.finish_reply
            )
        if action is None:
            if (written := written or (yield from self._execute(messages))) is None:
                return None
            action, turn = (
                written[0],
                Turn(actor="executor", truncated=written[1].truncated, tokens=written[1].tokens),
            )
        put = put or [(q, self._decision(menu, q, turn.actor, q.answer(action))) for q in menu.path(action)]

        turn.decisions = [decision for _, decision in put]
        if gold:
            self._label(menu, put, gold, action, turn)
        self._turns += 1
        return action, turn

    def close(self) -> None:
        self._executor.close()

    def _execute(self, messages: Sequence[Message]) -> Play[tuple[Action, Turn] | None]:
        """If the chooser has filled the executor's context, that is a token cap and no failure."""
        try:
            return (yield from self._executor.act(messages))
        except PromptTooLong:
            if self._turns:
                return None
            raise

    def _decision(
        self, menu: Menu, question: Question, actor: Actor | None, answer: str | None = None
    ) -> Decision:
        place: dict[str, Any] = {
            "task_id": self._job.task.id,
            "sibling": self._job.sibling,
            "turn": self._turns,
        }
        options = list(question.values)
        return Decision(
            menu.state, question.text, options, answer=answer, actor=actor, after_mistake=self._erred, **place
        )

    def _ask(
        self,
        menu: Menu,
        question: Question,
        random: np.random.Generator,
        put: list[tuple[Question, Decision]],
    ) -> Play[Any]:
        """The value that the chooser picks, or `OTHER` if the executor must act."""
        cast, temperature = self._harness.cast, self._job.temperature
        if len(question.values) == 1:
            return Special.OTHER
        decision = self._decision(menu, question, "chooser")
        if cast.shuffle is not None:
            decision = shuffled(decision, seeds.generator(cast.shuffle, decision.state, decision.question))
        put.append((question, decision))
        if (logits := (yield self._harness.submit(decision))) is None:
            return Special.OTHER
        probabilities = cast.calibration.probabilities(logits)
        decision.probabilities = probabilities.tolist()
        if cast.calibration.defers(probabilities):
            return Special.OTHER
        noise = temperature * random.gumbel(size=len(logits))
        decision.answer = decision.options[int(np.argmax(logits / cast.calibration.temperature + noise))]
        return question.values[decision.answer]

    def _label(
        self, menu: Menu, put: Sequence[tuple[Question, Decision]], gold: Action, action: Action, turn: Turn
    ) -> None:
        """The arguments of a wrong tool have no gold answer."""
        key = self._harness.key
        for question, decision in put:
            if answer := question.answer(gold):
                decision.gold, decision.label_source = answer, "answer-key" if key else "model-labelled"
        self._erred |= departs(menu, action, gold)
        if key:
            risky = (call for call in action.calls if call.name in key.irreversible and not call.error)
            turn.irreversible_error = any(
                call not in gold.calls and departs(menu, Action(calls=(call,)), gold) for call in risky
            )


def shuffled(decision: Decision, random: np.random.Generator) -> Decision:
    return decision.reordered(random.permutation(len(decision.options)).tolist())


def decisions_of(episodes: Sequence[Episode]) -> list[Decision]:
    """The labelled decisions of the episodes that did not break."""
    turns = (turn for episode in episodes if not episode.failed for turn in episode.turns)
    return [decision for turn in turns for decision in turn.decisions if decision.gold is not None]


def reward(episode: Episode, config: DecisionConfig) -> float:
    """R = S·(1 − call_penalty·min(1, N / call_cap)) − error_penalty·E."""
    calls = min(1.0, episode.metrics["executor_calls"] / config.call_cap)
    erred = episode.metrics.get("irreversible_errors", 0) > 0
    return episode.success * (1 - config.call_penalty * calls) - config.error_penalty * erred
