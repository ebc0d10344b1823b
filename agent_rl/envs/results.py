"""Checks what `reset` and `step` return, and reduces it to plain Python values."""

import json
import math
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

from agent_rl.envs.faults import ContractError
from agent_rl.envs.protocol import Start, Step
from agent_rl.episode import Action
from agent_rl.schemas import plain_tool
from agent_rl.text import storable

_ROLES = ("system", "user", "assistant", "tool")
_ROUNDING = 1e-6
"""Covers a sum of shares in float32."""
MAX_METRIC = 1e150
"""The square of a larger one overflows in a variance."""


def wrong(what: str, expected: str, value: Any) -> str:
    try:
        shown = reprlib.repr(value)
    except ValueError:  # Python does not print an integer of thousands of digits.
        shown = "with a huge number"
    return f"{what} must be {expected}, not {type(value).__name__} {shown}"


def _scalar(value: Any) -> Any:
    """The Python value of a scalar of NumPy, JAX or PyTorch."""
    return value.item() if getattr(value, "shape", None) == () else value


def finite(value: Any) -> bool:
    value = _scalar(value)
    try:
        return isinstance(value, numbers.Real) and math.isfinite(value)
    except OverflowError:
        return False


def rounded(completion: Any) -> Any:
    """1 for a completion that misses it only by rounding, and 0 for one just below 0. Others stay."""
    if finite(completion) and abs(float(completion) - 1) <= _ROUNDING:
        return 1.0
    return 0.0 if finite(completion) and -_ROUNDING <= completion < 0 else completion


def _flag(value: Any) -> bool:
    return isinstance(_scalar(value), bool)


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        return False
    return isinstance(message.get("content"), str) or bool(message.get("tool_calls"))


def _is_tool(tool: Any) -> bool:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping):
        return False
    return isinstance(function.get("name"), str) and isinstance(function.get("parameters", {}), Mapping)


def checked_start(start: Any) -> Start:
    """A copy of `start` for the caller to keep, or a `ContractError` naming each mistake."""
    if not isinstance(start, Start):
        raise ContractError(wrong("the result", "an agent_rl.Start", start))
    problems = []
    if not isinstance(start.messages, list | tuple) or not start.messages:
        problems.append(wrong("messages", "a list of one or more messages", start.messages))
    else:
        shape = f'{{"role": one of {", ".join(_ROLES)}, "content": text}}'
        problems += [wrong("a message", shape, m) for m in start.messages if not _is_message(m)]
    if not isinstance(start.tools, list | tuple):
        problems.append(wrong("tools", "a list", start.tools))
    else:
        shape = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
        problems += [wrong("a tool", shape, tool) for tool in start.tools if not _is_tool(tool)]
    if not isinstance(start.state_key, str | None):
        problems.append(wrong("state_key", "text", start.state_key))
    if problems:
        raise ContractError("; ".join(problems))
    try:
        messages, tools = json.loads(storable(json.dumps([start.messages, start.tools], ensure_ascii=False)))
    except (TypeError, ValueError) as error:
        raise ContractError(f"messages and tools must hold only JSON values: {error}") from None
    try:
        return Start(messages, [plain_tool(tool) for tool in tools], start.state_key)
    except ValueError as error:
        raise ContractError(str(error)) from None


def checked_step(step: Any, action: Action) -> Step:
    """`step` with plain floats and booleans, or a `ContractError` naming each mistake."""
    if not isinstance(step, Step):
        raise ContractError(wrong("the result", "an agent_rl.Step", step))
    problems = []
    observation = step.observation
    if isinstance(observation, list | tuple) and all(isinstance(text, str) for text in observation):
        if len(observation) != len(action.calls):
            problems.append(
                f"the observation has {len(observation)} results for {len(action.calls)} calls: "
                "give one text, or one result for each call"
            )
    elif not isinstance(observation, str):
        problems.append(wrong("the observation", "text or a list of texts", observation))
    if not _flag(step.done):
        problems.append(wrong("done", "True or False", step.done))
    if step.success is not None and not _flag(step.success):
        problems.append(wrong("success", "True or False", step.success))
    if step.reward is not None and not finite(step.reward):
        problems.append(wrong("the reward", "a finite number", step.reward))
    completion = rounded(step.completion)
    if completion is not None and not (finite(completion) and 0 <= completion <= 1):
        problems.append(wrong("completion", "a number from 0 to 1", step.completion))
    if not isinstance(step.state_key, str | None):
        problems.append(wrong("state_key", "text", step.state_key))
    if not isinstance(step.metrics, Mapping) or not all(
        isinstance(name, str) and finite(value) for name, value in step.metrics.items()
    ):
        problems.append(wrong("metrics", "a dict of names and finite numbers", step.metrics))
    else:
        problems += [
            wrong(f"the metric {name!r:.80}", f"within ±{MAX_METRIC:g}", value)
            for name, value in step.metrics.items()
            if abs(float(value)) > MAX_METRIC
        ]
    if problems:
        raise ContractError("; ".join(problems))
    return Step(
        storable(observation) if isinstance(observation, str) else list(map(storable, observation)) or "",
        bool(step.done),
        None if step.reward is None else float(step.reward),
        step.state_key,
        {storable(name): float(value) for name, value in step.metrics.items()},
        None if step.success is None else bool(step.success),
        None if completion is None else float(completion),
    )
