"""A task's prompt as messages, and the environment that is nothing but a prompt."""

import re
import string
from collections.abc import Callable, Sequence
from typing import Any

from agent_rl.envs.protocol import Env, Start, Step
from agent_rl.episode import Action, Message, Task, plain_message
from agent_rl.errors import UsageError

Prompt = str | Callable[[Task], str | Sequence[Message]]
UNGRADED = "agent_rl/ungraded"
"""A metric that is never logged. It leaves an episode's outcome to its first reward, also within a mix."""


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, dict) and ("role" in first or first.keys() >= {"from", "value"})


def _filled(prompt: str, task: Task) -> Any:
    formatter = string.Formatter()
    try:
        for _, name, _, _ in formatter.parse(prompt):
            if name and _is_chat(value := formatter.get_field(name, (), task.data)[0]):
                if prompt != f"{{{name}}}":
                    raise UsageError(
                        f"The field {name!r} holds messages, which cannot go inside a text. Use the prompt "
                        f"{{{name}}} alone, and put instructions in the system message."
                    )
                return value
        if (alone := re.fullmatch(r"\{(\w+)\}", prompt)) and task.data[alone[1]] in (None, []):
            raise UsageError(f"The field {alone[1]!r} of task {task.id!r} is empty, so there is no prompt.")
        return prompt.format_map(task.data)
    except KeyError as error:
        raise UsageError(
            f"The prompt needs the field {error}, and task {task.id!r} has {', '.join(task.data) or 'none'}."
        ) from None


def opening(prompt: Prompt, system: str | None, task: Task) -> list[Message]:
    """A text becomes the user's message, and messages stay as they are. Their own system message wins."""
    value = prompt(task) if callable(prompt) else _filled(prompt, task)
    messages = [{"role": "user", "content": value}]
    if _is_chat(value):
        messages = [*map(plain_message, [value] if isinstance(value, dict) else value)]
    if messages[-1]["role"] == "assistant":
        raise UsageError(f"The prompt of task {task.id!r} ends with the assistant's reply. Leave that out.")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


class Prompts(Env):
    """One reply to each task's prompt. The reward functions judge it.

    Args:
        prompt: A format string over the task's data. A lone field may hold a list of messages.
        system: The system message.
    """

    def __init__(self, prompt: Prompt = "{prompt}", system: str | None = None):
        if not (isinstance(prompt, str) and "{" in prompt or callable(prompt)):
            raise UsageError(f"The prompt {prompt!r} names no field of the task. Write it as '{{question}}'.")
        self._prompt, self._system = prompt, system

    def reset(self, task: Task) -> Start:
        return Start(opening(self._prompt, self._system, task))

    def step(self, action: Action) -> Step:
        return Step(done=True, metrics={UNGRADED: 1})
