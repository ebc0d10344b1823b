"""Scores finished episodes with a user's reward functions and judges, all at once."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agent_rl import plugins, presets
from agent_rl.config import Config, RewardsConfig
from agent_rl.envs.faults import EnvError, EnvTimeout
from agent_rl.envs.reward_calls import Answer, Caller, RewardFunction
from agent_rl.envs.runners import Runner, make_runner
from agent_rl.episode import End, Episode, Task
from agent_rl.errors import UsageError
from agent_rl.rollout import scheduler
from agent_rl.rollout.endpoint import EndpointError
from agent_rl.rollout.judge import Judge, JudgeClient

One = str | Callable[..., Any]
Reward = One | Sequence[One] | Mapping[str, One]
_BUILT_IN: dict[str, One] = {"env": lambda episode: episode.reward, "judge": Judge()}
_CHECKED_TASKS = 1000
_MAX_WORKERS = 16
_given: dict[str, One] = {}
"""What `train` was given and no import would find, such as a lambda, under its name in the config."""


def _load(spec: str) -> One:
    if found := _given.get(spec) or _BUILT_IN.get(spec):
        return found
    module, _, name = spec.partition(":")
    if module in ("<given>", "__main__") and not hasattr(sys.modules.get(module), name):
        raise UsageError(
            f"The reward {name} belongs to the script or notebook that began this run. Put it in a module, "
            "and name it in env.reward as module:function."
        )
    return plugins.load(spec, "reward")


def _name(one: One) -> str:
    while isinstance(one, functools.partial):
        one = one.func
    if isinstance(one, str):
        return one.rpartition(":")[2]
    return "judge" if isinstance(one, Judge) else getattr(one, "__name__", type(one).__name__).strip("<>_")


def _named(reward: Reward | None) -> dict[str, One]:
    """Equal names are numbered."""
    if isinstance(reward, Mapping):
        if bad := [name for name in reward if not (isinstance(name, str) and name.isidentifier())]:
            raise UsageError(f"A reward's name must be one word, unlike {bad[0]!r}.")
        return dict(reward)
    if isinstance(reward, str):
        reward = [spec.strip() for spec in reward.split(",") if spec.strip()]
    ones = list(reward) if isinstance(reward, Sequence) else [] if reward is None else [reward]
    names = [*map(_name, ones)]
    return {
        name if names.count(name) == 1 else f"{name}_{names[: index + 1].count(name)}": one
        for index, (name, one) in enumerate(zip(names, ones, strict=True))
    }


def with_reward(config: Config, reward: Reward) -> Config:
    """`config` with these rewards in `env.reward`."""
    specs = []
    for name, one in _named(reward).items():
        if isinstance(one, str) and (_name(one) == name or not isinstance(reward, Mapping)):
            specs.append(one)
        elif getattr(sys.modules.get(module := getattr(one, "__module__", "")), name, None) is one:
            specs.append(f"{module}:{name}")
        else:
            specs.append(f"<given>:{name}")
            _given[specs[-1]] = _load(one) if isinstance(one, str) else one
    return dataclasses.replace(config, env=dataclasses.replace(config.env, reward=",".join(specs) or None))


class Rewards:
    """An episode's reward as a weighted sum. Close it when done."""

    def __init__(self, reward: Reward | None, weights: Sequence[float], timeout: float):
        self._terms: dict[str, RewardFunction | Judge] = {}
        for name, given in _named(reward).items():
            one = _load(given) if isinstance(given, str) else given
            if not callable(one):
                raise UsageError(f"The reward {name} must be a function or a Judge, not {one!r:.80}.")
            self._terms[name] = one if isinstance(one, Judge) else RewardFunction(name, one)
        self._timeout, self._stack = timeout, contextlib.ExitStack()
        self._judges: dict[str, JudgeClient] = {}
        self._runners: dict[tuple[str, str], Runner] = {}
        self._alarmed: set[str] = set()
        """Functions that set an alarm, which works only in a process's main thread."""
        self._set(Config(rewards=presets.section(RewardsConfig, {"weights": weights})))

    def __bool__(self) -> bool:
        return bool(self._terms)

    def configure(self, config: Config) -> None:
        """Takes a run's `rewards`, `judge` and `endpoint` keys. A judge that cannot be reached shows now."""
        self._set(config)
        for name in self._terms:
            if judge := self._judge(name):
                judge.endpoint.check()
        if config.judge.rubric and not self._judges:
            raise UsageError("judge.rubric is set, and no reward uses it. Add judge to env.reward.")

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuses a function that asks for what the tasks do not have."""
        for term in self._terms.values():
            if isinstance(term, RewardFunction):
                term.check(tasks[:: -(-len(tasks) // _CHECKED_TASKS) or 1])

    def score(self, groups: Sequence[Sequence[Episode]], concurrency: int) -> None:
        """Sets each episode's rewards, or fails it."""
        calls = [
            (name, unit)
            for name in self._terms
            for group in groups
            for unit in ([group] if self._takes_group(name) else [[episode] for episode in group])
        ]
        answers: dict[int, Answer] = {}
        for isolation, limit in (
            ("thread", concurrency),
            ("process", min(os.cpu_count() or 1, _MAX_WORKERS)),
        ):
            due = [n for n, (name, _) in enumerate(calls) if self._isolation(name) == isolation]
            plays = [self._call(*calls[n]) for n in due]
            done = scheduler.run(plays, lambda _: None, min(limit, concurrency), delay=None)
            answers |= zip(due, done, strict=True)
            self._alarmed |= {calls[n][0] for n, answer in answers.items() if answer.set_alarm}
        self._settle([(*call, answers[n]) for n, call in enumerate(calls)])
        for episode in (episode for group in groups for episode in group):
            self._total(episode)

    def close(self) -> None:
        self._stack.close()

    def _set(self, config: Config) -> None:
        weights = config.rewards.weights or (1.0,) * len(self._terms)
        if len(weights) != len(self._terms):
            names = ", ".join(self._terms) or "none"
            raise UsageError(f"rewards.weights has {len(weights)} weights, and the rewards are: {names}.")
        self._config, self._weights = config, dict(zip(self._terms, weights, strict=True))

    def _judge(self, name: str) -> JudgeClient | None:
        if isinstance(term := self._terms[name], Judge) and name not in self._judges:
            self._judges[name] = term(self._config)
            self._stack.callback(self._judges[name].endpoint.close)
        return self._judges.get(name)

    def _takes_group(self, name: str) -> bool:
        term: Any = self._judge(name) or self._terms[name]
        return term.takes_group

    def _isolation(self, name: str) -> str:
        if name in self._judges:
            return "thread"
        return "process" if name in self._alarmed else self._config.rewards.isolation

    def _call(self, name: str, episodes: Sequence[Episode]) -> scheduler.Play[Answer]:
        term, place = self._terms[name], (name, self._isolation(name))
        try:
            if isinstance(term, Judge):
                return Answer([{"score": value} for value in (yield from self._judges[name].grade(episodes))])
            if place not in self._runners:
                make: Any = functools.partial(Caller, term.function)
                self._runners[place] = self._stack.enter_context(make_runner(make, place[1], self._timeout))
            count = len(episodes) if term.takes_group else None
            with contextlib.closing(self._runners[place].open()) as session:
                return (yield session.call("reward", *term.arguments(episodes), count))
        except EnvTimeout:
            return Answer(fault=f"gave no answer within env.timeout={self._timeout:g} s")
        except (EnvError, EndpointError) as error:
            return Answer(fault=f"failed: {error}")

    def _settle(self, answers: Sequence[tuple[str, Sequence[Episode], Answer]]) -> None:
        """What a function wrote into its copy of an episode, such as a metric, is kept."""
        written = [
            (episode, key, value)
            for _, episodes, answer in answers
            for episode, copy in zip(episodes, answer.episodes, strict=False)
            for key, value in vars(copy).items()
            if value != vars(episode).get(key)
        ]
        for episode, key, value in written:
            setattr(episode, key, episode.metrics | value if key == "metrics" else value)
        for name, episodes, answer in answers:
            for episode, score in zip(episodes, answer.scores, strict=False):
                parts = (score or {}).items()
                episode.rewards |= {name if key == "score" else f"{name}/{key}": part for key, part in parts}
            for episode in episodes:
                if answer.fault and not episode.failed:
                    episode.end, episode.error = End.ENV_ERROR, f"The reward {name} {answer.fault}"

    def _total(self, episode: Episode) -> None:
        applying = [name for name in self._terms if name in episode.rewards]
        if not (applying or episode.failed):
            episode.end, episode.error = End.ENV_ERROR, f"Every reward gave None: {', '.join(self._terms)}"
        episode.reward = sum(self._weights[name] * episode.rewards[name] for name in applying)
