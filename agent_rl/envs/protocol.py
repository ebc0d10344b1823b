"""What an environment is: `reset`, `step` and `close`, in text."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from agent_rl.episode import Action, Message, Task, Tool


@dataclasses.dataclass(frozen=True)
class Start:
    """The opening of an episode, which `reset` returns."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    state_key: str | None = None


@dataclasses.dataclass(frozen=True)
class Step:
    """An environment's answer to an action."""

    observation: str | Sequence[str] = ""
    """One text, or one result for each of the action's calls."""
    done: bool = False
    reward: float | None = None
    """Rewards are summed over the episode. If no step gives one, the episode's reward is its completion."""
    state_key: str | None = None
    """Equal for equal states of one task. Step advantages compare actions taken in the same state."""
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """Named numbers to log. The episode keeps the last value of each."""
    success: bool | None = None
    """Whether the task was solved, read when `done` is true. The default is whether `completion` is 1."""
    completion: float | None = None
    """The share of sub-goals met so far. Give it at every step if capped episodes earn partial credit."""


class Env(Protocol):
    """An environment. One instance lives for one episode, so keep the constructor cheap."""

    def reset(self, task: Task) -> Start: ...

    def step(self, action: Action) -> Step: ...

    def close(self) -> None:
        """Frees what the episode held."""
        return


@runtime_checkable
class Expert(Protocol):
    """An environment that knows a good action in its current state. No student or skill writer sees it."""

    def expert(self) -> Action: ...


@dataclasses.dataclass(frozen=True)
class DecisionState:
    """What is being decided: which tool to call if `tool` is None, or else that tool's `argument`."""

    task: Task
    messages: Sequence[Message]
    tool: str | None = None
    argument: str | None = None
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The call's earlier arguments."""


@runtime_checkable
class Gold(Protocol):
    """An environment that knows the right answer to a decision. It may name its `irreversible` tools too."""

    def gold(self, state: DecisionState, options: Sequence[str]) -> Any:
        """Returns the right option, or an argument's right value even if it is not offered, or else None."""
        ...


@runtime_checkable
class TaskGenerator(Protocol):
    """An environment that brings its own tasks."""

    def tasks(self, split: str) -> Sequence[Task]:
        """Returns the tasks of `train`, `validation`, `test` or another split, the same on every call."""
        ...
