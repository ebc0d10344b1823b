"""What an environment knows about right and wrong: its `gold` or `expert`, and its `irreversible` tools."""

import contextlib
import dataclasses
from collections.abc import Collection
from typing import Any

from agent_rl.envs.faults import ContractError
from agent_rl.envs.protocol import DecisionState
from agent_rl.envs.runners import Runner, Session
from agent_rl.episode import Action, Task
from agent_rl.errors import UsageError
from agent_rl.methods.decisions.menu import Menu, Question, Special, spelled
from agent_rl.rollout.policies import expert_action
from agent_rl.rollout.scheduler import Play

DONE = "Done."
"""A scripted last reply. Only that it has no call matters to a label."""


@dataclasses.dataclass(frozen=True)
class AnswerKey:
    """It is false if the environment has neither method."""

    has_gold: bool = False
    has_expert: bool = False
    irreversible: frozenset[str] = frozenset()

    @classmethod
    def of(cls, runner: Runner) -> "AnswerKey":
        with contextlib.closing(runner.open()) as session:
            names = session.call("__dir__").result()
            tools = (
                session.call("__getattribute__", "irreversible").result() if "irreversible" in names else ()
            )
        if isinstance(tools, str) or not isinstance(tools, Collection) or {*map(type, tools)} - {str}:
            raise UsageError(
                f"The environment's irreversible must be a set of tool names, not {tools!r:.80}."
            )
        return cls("gold" in names, "expert" in names, frozenset(tools))

    def __bool__(self) -> bool:
        return self.has_gold or self.has_expert

    def action(self, session: Session, menu: Menu, task: Task) -> Play[Action | None]:
        """The gold action, or None where `gold` knows none. Free text that it does not give is empty."""
        if not self.has_gold:
            return (yield from expert_action(session))

        def ask(question: Question) -> Play[Any]:
            state = DecisionState(task, menu.messages, question.tool, question.argument, question.arguments)
            answer = yield session.call("gold", state, list(question.values))
            if answer is None and question.tool is None:
                return Special.OTHER
            if answer is None:
                return Special.OMIT if question.option(Special.OMIT) else ""
            if not isinstance(answer, str | int | float | list | dict):
                raise ContractError(f"gold must return an option or a JSON value, not {answer!r:.80}")
            if isinstance(answer, str) and answer in question.values:
                return "" if question.values[answer] is Special.OTHER else question.values[answer]
            if question.tool is None:
                raise ContractError(f"gold returned {answer!r:.80}, but the options are {[*question.values]}")
            return answer

        return (yield from menu.assemble(ask, DONE))


def departs(menu: Menu, action: Action, gold: Action) -> bool:
    """Whether `action` differs from `gold` in an answer, or in a value that is no option and no free text."""
    if any(question.answer(action) != question.answer(gold) for question in menu.path(gold)):
        return True
    given, wanted = (one.calls[0].arguments if one.calls else {} for one in (action, gold))
    exact = {name: v for name, v in wanted.items() if not isinstance(v, str) or len(v.split()) == 1}
    return any(given.get(name) != v and spelled(given.get(name)) != spelled(v) for name, v in exact.items())
