"""Builds a tool-calling environment from typed Python functions and a scoring function."""

import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agent_rl.awaiting import Awaiter
from agent_rl.envs.prompts import Prompt, opening
from agent_rl.envs.protocol import DecisionState, Env, Start, Step
from agent_rl.envs.results import rounded
from agent_rl.episode import Action, Task, ToolCall
from agent_rl.errors import UsageError, unknown

if TYPE_CHECKING:
    from agent_rl.envs.signatures import Signature


class ToolError(Exception):
    """Raise it in a tool to tell the agent of its mistake. Any other exception fails the episode."""


def _answer(call: ToolCall, signatures: Mapping[str, "Signature"], state: Any, awaiter: Awaiter) -> str:
    if call.error:
        return f"Error: {call.error}."
    if call.name not in signatures:
        return f"Error: {unknown('tool', call.name, signatures)}"
    signature = signatures[call.name]
    try:
        arguments = signature.convert(call.arguments)
    except ValueError as error:
        return f"Error: {error}"
    try:
        arguments |= {"state": state} if signature.takes_state else {}
        result = awaiter.wait(signature.function(**arguments))
    except ToolError as error:
        return f"Error: {error}"
    except Exception as error:
        error.add_note("If the agent is at fault, raise agent_rl.envs.ToolError instead.")
        raise
    if result is None:
        return "OK."
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def tool_env(
    tools: Sequence[Callable[..., Any]],
    score: Callable[[Task, Any, str], float | Awaitable[float]],
    *,
    prompt: Prompt = "{prompt}",
    system: str | None = None,
    state: Callable[[Task], Any] | None = None,
    tasks: Callable[[str], Iterable[Task | Mapping[str, Any]]] | None = None,
    gold: Callable[[DecisionState, Sequence[str]], Any] | None = None,
    irreversible: Sequence[Callable[..., Any] | str] = (),
) -> type[Env]:
    """An environment class in which the agent calls `tools` until it replies without a call.

    The tools, `score`, `state` and `gold` may be async.

    Args:
        tools: Functions whose hints and docstrings become the schemas. One with a parameter named `state`
            gets the episode's state there.
        score: `score(task, state, reply)` gives the completion, from 0 to 1, or a bool. 1 is a success.
        prompt: A format string over the task's data, or a function of the task. It gives a text or messages.
        system: The system message.
        state: Makes an episode's state from its task. The default is a copy of the task's data.
        tasks: Gives the tasks of a split.
        gold: `gold(state, options)` gives the right answer to a decision, for the decision methods.
        irreversible: Those of `tools`, or their names, whose wrong use cannot be undone.
    """
    from agent_rl.envs.signatures import Signature  # Other environments need not wait for pydantic.

    signatures = {signature.name: signature for signature in map(Signature, tools)}
    if len(signatures) < len(tools):
        raise UsageError("Two tools have the same name. Rename one.")
    risky = frozenset(getattr(tool, "__name__", str(tool)) for tool in irreversible)
    for name in sorted(risky - signatures.keys()):
        raise unknown("irreversible tool", name, signatures)
    try:
        inspect.signature(score).bind("task", "state", "reply")
    except TypeError as error:
        raise UsageError(f"The scoring function must take (task, state, reply): {error}.") from None

    class ToolEnv(Env):
        irreversible = risky

        def __init__(self) -> None:
            self._awaiter = Awaiter()
            if gold:
                self.gold = gold
            if tasks:
                self.tasks = lambda split: list(tasks(split))

        def reset(self, task: Task) -> Start:
            self._task = task
            self._state = (
                self._awaiter.wait(state(task)) if state else json.loads(json.dumps(dict(task.data)))
            )
            return Start(
                opening(prompt, system, task), [signature.schema for signature in signatures.values()]
            )

        def step(self, action: Action) -> Step:
            if action.calls:
                return Step([_answer(call, signatures, self._state, self._awaiter) for call in action.calls])
            completion = rounded(self._awaiter.wait(score(self._task, self._state, action.text)))
            if completion is None:
                raise UsageError("The scoring function returned None. Return a number from 0 to 1.")
            return Step(done=True, completion=completion, success=bool(completion == 1))

        def close(self) -> None:
            self._awaiter.close()

    return ToolEnv
