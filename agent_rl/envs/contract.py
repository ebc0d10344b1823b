"""Plays a few short episodes to find an environment's mistakes before any model loads."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agent_rl.envs import registry
from agent_rl.envs.faults import ContractError, EnvError, EnvTimeout
from agent_rl.envs.protocol import Env, Start
from agent_rl.envs.runners import Runner, Session, make_runner
from agent_rl.envs.tasks import as_tasks, load_tasks
from agent_rl.episode import Action, Task, ToolCall
from agent_rl.errors import UsageError

_TRIES = 3
_EXPERT_TURNS = 10
_SAMPLES = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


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
    if start.tools:
        call = _sample_call(start.tools[0]["function"])
        malformed = ToolCall(call.name, error="the call is not closed", raw=f"{call.name}(")
        probes["a malformed call"] = Action(calls=(malformed,))
        probes["a call to an unknown tool"] = Action(calls=(ToolCall("no_such_tool"),))
        probes[f"two calls of {call}"] = Action(calls=(call, call))
    return probes | {"a reply without a call": Action("Hello.")}


class _Trial:
    """The check of one task. `mistakes` break the contract; `faults` are exceptions, hangs and crashes."""

    def __init__(self, runner: Runner, task: Task) -> None:
        self._runner, self._task = runner, task
        self._first: Start | None = None
        self.mistakes: dict[str, str] = {}
        self.faults: dict[str, str] = {}
        self.hung = False
        self._episode(self._expert)
        self._left = _probes(self._first) if self._first else {}
        while self._left and not self.hung and self._episode(self._probe):
            pass

    def _episode(self, play: Callable[[Session], None]) -> bool:
        """Resets a new environment and plays on it. Returns whether the reset worked."""
        start, self._context = None, ""
        with contextlib.closing(self._runner.open()) as session:
            try:
                start = session.call("reset", self._task).result()
                self._first = self._first or start
                if start != self._first:
                    self.mistakes["repeat"] = (
                        f"Task {self._task.id!r}: reset is not repeatable: two new environments opened "
                        "differently. Draw random values from random.Random(task.id)."
                    )
                play(session)
            except EnvError as error:
                self.hung |= isinstance(error, EnvTimeout)
                found = self.mistakes if isinstance(error, ContractError) else self.faults
                found.setdefault(str(error), f"Task {self._task.id!r}{self._context}: {error}")
        return start is not None

    def _probe(self, session: Session) -> None:
        while self._left:
            name = next(iter(self._left))
            self._context = f", on {name}"
            if session.call("step", self._left.pop(name)).result().done:
                return

    def _expert(self, session: Session) -> None:
        if "expert" not in session.call("__dir__").result():
            return
        self._context = ", following the expert"
        for _ in range(_EXPERT_TURNS):
            action = session.call("expert").result()
            if not isinstance(action, Action):
                raise ContractError(f"expert must return an agent_rl.Action, not {type(action).__name__}")
            if session.call("step", action).result().done:
                return


def _own_tasks(runner: Runner) -> Any:
    with contextlib.closing(runner.open()) as session:
        try:
            return session.call("tasks", "train").result()
        except ContractError:
            raise UsageError("The environment has no tasks(split) method. Add one, or pass tasks.") from None
        except EnvError as error:
            raise UsageError(f"The environment gave no tasks: {error}") from error


def check(
    env: str | Callable[..., Env],
    tasks: str | Sequence[Task] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    isolation: str = "thread",
    timeout: float = 60.0,
) -> None:
    """Raises a `UsageError` that names each contract mistake found in a few short episodes.

    Training survives an occasional exception, hang or crash, so one only earns a warning if another
    task then passes.

    Args:
        env: A built-in name, `package.module:Name`, or a class.
        tasks: Tasks, or where to load them from. The default is the environment's own training tasks.
        kwargs: For the environment's constructor.
        isolation: `thread` or `process`.
        timeout: Seconds for each call.
    """
    make_env = registry.factory(env, kwargs)
    mistakes: dict[str, str] = {}
    faults: dict[str, str] = {}
    with make_runner(make_env, isolation, timeout) as runner:
        if isinstance(tasks, str):
            tasks = load_tasks(tasks, "train", make_env)
        elif tasks is None:
            tasks = as_tasks("The environment's tasks('train')", lambda: _own_tasks(runner))
        else:
            given = tasks[:_TRIES]
            tasks = as_tasks("The list of tasks", lambda: given)
        hangs = 0
        for task in tasks[:_TRIES]:
            trial = _Trial(runner, task)
            if not trial.mistakes and not trial.faults:
                for fault in faults.values():
                    logging.getLogger(__name__).warning("The environment fails at times. %s", fault)
                return
            mistakes, faults, hangs = trial.mistakes, trial.faults | faults, hangs + trial.hung
            if mistakes or hangs == 2:
                break
    lines = [*mistakes.values(), *faults.values()]
    raise UsageError("\n- ".join(["The environment failed its check:", *lines]))
