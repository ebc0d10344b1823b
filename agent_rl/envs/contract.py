"""Plays a few short episodes to find an environment's mistakes before any model loads."""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agent_rl.data.tasks import as_tasks, load_tasks
from agent_rl.envs import registry
from agent_rl.envs.faults import ContractError, EnvError, EnvTimeout
from agent_rl.envs.protocol import Env, Start, Step
from agent_rl.envs.runners import Runner, Session, make_runner
from agent_rl.episode import Action, Task, ToolCall
from agent_rl.errors import UsageError

_TASKS = 5
_HANGS = 3
_EXPERT_TURNS = 20
_EXPERT, _REPLAY = "the expert's actions", "a replay"
_SAMPLES = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}
_log = logging.getLogger(__name__)


def _sample_call(function: Mapping[str, Any]) -> ToolCall:
    parameters = function.get("parameters", {})
    arguments = {}
    for name in parameters.get("required", ()):
        schema = parameters.get("properties", {}).get(name, {})
        arguments[name] = (schema.get("enum") or [_SAMPLES.get(str(schema.get("type")), "1")])[0]
    return ToolCall(function["name"], arguments)


def _probes(start: Start) -> dict[str, Action]:
    """What an untrained model does all the time. Those likely to end an episode come last."""
    probes = {}
    if calls := [_sample_call(tool["function"]) for tool in start.tools]:
        malformed = ToolCall(calls[0].name, error="the call is not closed", raw=f"{calls[0].name}(")
        probes["a malformed call"] = Action(calls=(malformed,))
        probes["a call to an unknown tool"] = Action(calls=(ToolCall("no_such_tool"),))
        probes |= {str(call): Action(calls=(call,)) for call in calls}
        probes["two calls in one reply"] = Action(calls=(calls[0], calls[0]))
    return probes | {"the reply '1'": Action("1"), "the reply 'Hello.'": Action("Hello.")}


class _Trial:
    """The check of one task. `mistakes` break the contract; `faults` are exceptions, hangs and crashes.

    It skips the parts named in `passed`, and adds those that pass now.
    """

    def __init__(self, runner: Runner, task: Task, passed: set[str]) -> None:
        self._runner, self._task, self._passed = runner, task, passed
        self._first: Start | None = None
        self._played: list[tuple[Action, Step]] = []
        self._left: dict[str, Action] = {}
        self.mistakes: dict[str, str] = {}
        self.faults: dict[str, str] = {}
        self.hung = False
        if not self._episode(self._expert) or self._first is None:
            return
        self._left = {name: action for name, action in _probes(self._first).items() if name not in passed}
        while self._left and self._episode(self._probe):
            pass
        if _REPLAY not in passed:
            self._episode(self._replay)

    def _episode(self, play: Callable[[Session], None]) -> bool:
        """Resets a new environment and plays on it. Returns whether the reset worked."""
        if self.hung:
            return False
        start, self._part = None, "its start"
        with contextlib.closing(self._runner.open()) as session:
            try:
                start = session.call("reset", self._task).result()
                self._first = self._first or start
                if start != self._first:
                    self.mistakes["repeat"] = (
                        f"Task {self._task.id!r}: reset is not repeatable: two new environments opened "
                        "differently. Put a seed in the task's data, and draw from random.Random(seed)."
                    )
                play(session)
            except EnvError as error:
                self.hung |= isinstance(error, EnvTimeout)
                found = self.mistakes if isinstance(error, ContractError) else self.faults
                found.setdefault(str(error), f"Task {self._task.id!r}, on {self._part}: {error}")
        return start is not None

    def _expert(self, session: Session) -> None:
        if _EXPERT in self._passed or "expert" not in session.call("__dir__").result():
            return
        self._part = _EXPERT
        for _ in range(_EXPERT_TURNS):
            action = session.call("expert").result()
            if not isinstance(action, Action):
                raise ContractError(f"expert must return an agent_rl.Action, not {type(action).__name__}")
            self._played.append((action, session.call("step", action).result()))
            if self._played[-1][1].done:
                break
        self._passed.add(_EXPERT)

    def _probe(self, session: Session) -> None:
        played = [] if self._played else self._played  # Only one episode is kept for the replay.
        while self._left and not (played and played[-1][1].done):
            self._part = next(iter(self._left))
            action = self._left.pop(self._part)
            played.append((action, session.call("step", action).result()))
            self._passed.add(self._part)

    def _replay(self, session: Session) -> None:
        self._part = _REPLAY
        differs = any(session.call("step", action).result() != step for action, step in self._played)
        if differs and not self.mistakes:
            _log.warning(
                "Task %r: the environment answered the same actions differently in two episodes. Unless that "
                "is meant, seed it from the task: a group's episodes should face one problem.",
                self._task.id,
            )
        self._passed.add(_REPLAY)


def check(
    env: str | Callable[..., Env],
    tasks: str | os.PathLike[str] | Sequence[Task | Mapping[str, Any]] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    isolation: str = "thread",
    timeout: float = 60.0,
    expert: bool = True,
) -> None:
    """Raises a `UsageError` that names each contract mistake found in a few short episodes.

    Training survives an occasional exception, hang or crash, so one only earns a warning if the same
    action then passes on another task.

    Args:
        env: A built-in name, `package.module:Name`, or a class.
        tasks: Tasks, or where to load them from. The default is the environment's own training tasks.
        kwargs: For the environment's constructor.
        isolation: `thread` or `process`.
        timeout: Seconds for each call.
        expert: Whether to follow the environment's expert too, if it has one.
    """
    make_env = registry.factory(env, kwargs)
    if tasks is None or isinstance(tasks, str | os.PathLike):
        tasks = load_tasks(None if tasks is None else os.fspath(tasks), "train", make_env)
    count = min(_TASKS, len(tasks))
    spread = [tasks[index * len(tasks) // count] for index in range(count)]  # Neighbours often fail alike.
    mistakes: dict[str, str] = {}
    faults: dict[str, str] = {}
    passed = set() if expert else {_EXPERT}
    hangs = 0
    with make_runner(make_env, isolation, timeout) as runner:
        for task in as_tasks("The list of tasks", lambda: spread):
            trial = _Trial(runner, task, passed)
            if not trial.mistakes and not trial.faults:
                for fault in faults.values():
                    _log.warning("The environment fails at times. %s", fault)
                return
            mistakes, faults, hangs = trial.mistakes, trial.faults | faults, hangs + trial.hung
            if mistakes or hangs == _HANGS:
                break
    lines = [*mistakes.values(), *faults.values()]
    raise UsageError("\n- ".join(["The environment failed its check:", *lines]))
