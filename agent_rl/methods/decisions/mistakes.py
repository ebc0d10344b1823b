"""Mines mistakes from recorded decisions, and makes them again by script on other tasks."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from agent_rl.episode import Action, Decision, ToolCall
from agent_rl.methods.decisions.answer_key import DONE
from agent_rl.methods.decisions.menu import Menu, Question, Special, spelled, topic


class Mistake(NamedTuple):
    """`answer` was picked in place of `gold`, in a question about `topic`."""

    topic: str
    gold: str
    answer: str


def by_episode(decisions: Iterable[Decision]) -> Iterator[list[Decision]]:
    """Runs of decisions that follow each other in one episode. One without a task stands alone."""
    run: list[Decision] = []
    for decision in decisions:
        last = run[-1] if run else decision
        same = (decision.task_id, decision.sibling) == (
            last.task_id,
            last.sibling,
        ) and decision.turn >= last.turn
        if run and not (same and decision.task_id):
            yield run
            run = []
        run.append(decision)
    if run:
        yield run


def mine(decisions: Iterable[Decision]) -> collections.Counter[Mistake]:
    """The wrong answers after which an episode went on. Those of a script would only feed themselves."""
    return collections.Counter(
        Mistake(topic(d.question), d.gold, d.answer)
        for episode in by_episode(decisions)
        for d in episode
        if d.gold and d.answer and d.answer != d.gold and d.actor != "script" and d.turn < episode[-1].turn
    )


class Script:
    """Where known mistakes fit, it makes one with the chance `rate`, the common ones more often."""

    def __init__(self, mistakes: collections.Counter[Mistake], rate: float):
        self._rate = rate
        self._by_topic = {
            name: {mistake: mistakes[mistake] for mistake in group}
            for name, group in itertools.groupby(sorted(mistakes), key=lambda mistake: mistake.topic)
        }

    def action(self, menu: Menu, gold: Action, random: np.random.Generator) -> Action | None:
        if random.random() >= self._rate:
            return None
        fits: list[tuple[Question, str, float]] = []
        for question in menu.path(gold):
            right, wrong = question.answer(gold), wrong_options(question, gold)
            for mistake, count in self._by_topic.get(topic(question.text), {}).items():
                if mistake.gold == right and mistake.answer in wrong:
                    fits.append((question, mistake.answer, count))
                elif question.tool and mistake.gold not in question.values:
                    # It was about another task's spans, so any wrong one of these stands in.
                    fits += [(question, option, count / len(wrong)) for option in wrong]
        if not fits:
            return None
        counts = np.array([count for _, _, count in fits])
        question, option, _ = fits[random.choice(len(fits), p=counts / counts.sum())]
        return strayed(menu, gold, question, option, random)


def wrong_options(question: Question, gold: Action) -> list[str]:
    """`other` is none of them: it only asks the executor."""
    right = question.answer(gold)
    return [o for o, value in question.values.items() if o != right and value is not Special.OTHER]


def strayed(menu: Menu, gold: Action, question: Question, option: str, random: np.random.Generator) -> Action:
    """`gold` with this option in place of its own. A wrong tool gets gold's values where they fit."""
    value = question.values[option]
    if value is Special.FINISH:
        return Action(DONE)
    if question.tool:
        arguments = {**gold.calls[0].arguments, str(question.argument): value}
        return Action(
            calls=(ToolCall(question.tool, {k: v for k, v in arguments.items() if v is not Special.OMIT}),)
        )
    known = {spelled(one) for call in gold.calls[:1] for one in call.arguments.values()}
    arguments = {}
    for name in menu.parameters(value):
        argument = menu.argument(value, name, arguments)
        if not argument.option(Special.OMIT):
            options = [o for o, meant in argument.values.items() if not isinstance(meant, Special)]
            options = [o for o in options if o in known] or options
            arguments[name] = argument.values[options[random.integers(len(options))]] if options else ""
    return Action(calls=(ToolCall(value, arguments),))
