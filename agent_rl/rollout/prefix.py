"""A task's recorded prefix: the actions to replay, and whether they are still answered as they were."""

from collections.abc import Sequence

from agent_rl.episode import Action, Message, Task
from agent_rl.text import shortened


class Diverged(Exception):
    """A replay left its record, so the agent would not start where it once was."""


def exchanges(task: Task) -> list[tuple[Action, list[str]]]:
    """Each recorded action with the observations that answered it."""
    found: list[tuple[Action, list[str]]] = []
    for message in task.prefix:
        if message["role"] == "assistant":
            found.append((Action.from_message(message), []))
        else:
            found[-1][1].append(message["content"])
    return found


def check(index: int, recorded: Sequence[str], answers: Sequence[Message] | None, limit: int | None) -> None:
    """Raises `Diverged` unless the action at `index` got the recorded answers. None means that it ended."""
    if answers is None:
        raise Diverged(f"the episode ended at action {index + 1} of the prefix")
    expected = [shortened(text, limit).strip() for text in recorded]
    found = [message["content"].strip() for message in answers]
    if found != expected:
        raise Diverged(f"action {index + 1} of the prefix got {found!r:.200}, but once got {expected!r:.200}")
