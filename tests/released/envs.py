"""The user's code that the stored runs name. Changing what it does would break them, as it would a user's."""

import string

from agent_rl import Action, Env, Start, Step, Task
from agent_rl.envs import DecisionState, ToolError, tool_env


class Vowels(Env):
    """Two turns, each paid for the share of vowels and capitals in the reply."""

    def tasks(self, split):
        return [Task(f"{split}{n}", {"word": f"{split} {n}"}, "vowels", f"hint {n}") for n in range(6)]

    def reset(self, task):
        self.paid = []
        return Start([{"role": "user", "content": task.data["word"]}], state_key="first")

    def step(self, action):
        good = sum(letter in "aeiou" + string.ascii_uppercase for letter in action.text)
        self.paid.append(good / (len(action.text) + 1) / 2)
        total = sum(self.paid)
        return Step("more", len(self.paid) == 2, state_key="second", success=total > 0.3, completion=total)

    def expert(self):
        return Action("aloha")


def look(state: dict, door: int) -> str:
    """Says what is behind a door."""
    if door != state["door"]:
        raise ToolError("no such door.")
    return state["behind"]


def enter(state: dict, door: int) -> str:
    state["entered"] = door == state["door"]
    return "Inside."


def right_answer(state: DecisionState, options):
    seen = [message["content"] for message in state.messages if message["role"] == "tool"]
    if state.argument:
        return state.task.data["door"]
    if "Inside." in seen or "tiger" in seen:
        return "finish"
    return "enter" if "gold" in seen else "look"


def doors(split):
    first = {"train": 10, "validation": 50, "test": 70}[split]
    return [Task(str(n), {"door": n, "behind": ("gold", "tiger")[n % 2]}) for n in range(first, first + 12)]


Doors = tool_env(
    [look, enter],
    lambda task, state, reply: state.get("entered", False) == (task.data["behind"] == "gold"),
    prompt="Try door {door}.",
    tasks=doors,
    gold=right_answer,
    irreversible=[enter],
)


def confidence(tokens):
    return 0.01 * tokens.logp**2


def reward(episode):
    return episode.completion - 0.01 * len(episode.turns)


def above_worst(rewards):
    return rewards - rewards.min(axis=1, keepdims=True)
