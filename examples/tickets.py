"""Sort a help desk's tickets: agent-rl play --env=examples.tickets:Tickets"""

from typing import Literal

from agent_rl import Task
from agent_rl.envs import DecisionState, ToolError, tool_env

TEXTS = {
    "billing": ["I was charged twice.", "My invoice is wrong."],
    "support": ["I cannot log in.", "The app crashes."],
    "spam": ["Win a free cruise!", "Cheap watches here."],
    "praise": ["Thank you all!"],
}
NUMBERS = {"train": range(100, 700), "validation": range(700, 800), "test": range(800, 1000)}


def own(state: dict, ticket: int) -> dict:
    if ticket != state["ticket"]:
        raise ToolError("no such ticket.")
    return state


def read(state: dict, ticket: int) -> str:
    return own(state, ticket)["text"]


def route(state: dict, ticket: int, team: Literal["billing", "support"]) -> str:
    own(state, ticket)["outcome"] = team
    return f"Routed to {team}."


def thank(state: dict, ticket: int, text: str) -> str:
    own(state, ticket)["outcome"] = "praise" if "thank" in text.lower() else None
    return "Sent." if state["outcome"] else "Not sent: say thanks."


def delete(state: dict, ticket: int) -> str:
    own(state, ticket).update(outcome="spam", lost=state["kind"] != "spam")
    return "Deleted."


def score(task: Task, state: dict, reply: str) -> bool:
    return state.get("outcome") == task.data["kind"] and not state.get("lost")


def gold(state: DecisionState, options: list[str]) -> str | int:
    """The right answer in the state as it now is, whatever went wrong before."""
    task, results = state.task.data, [m["content"] for m in state.messages if m["role"] == "tool"]
    if state.argument:
        return {"ticket": task["ticket"], "team": task["kind"], "text": "Thank you, too!"}[state.argument]
    if "Deleted." in results or results[-1:] == [
        "Sent." if task["kind"] == "praise" else f"Routed to {task['kind']}."
    ]:
        return "finish"
    return (
        {"spam": "delete", "praise": "thank"}.get(task["kind"], "route")
        if task["text"] in results
        else "read"
    )


def tasks(split: str) -> list[Task]:
    texts = [(kind, text) for kind in TEXTS for text in TEXTS[kind]]
    drawn = ((n, *texts[n % len(texts)]) for n in NUMBERS[split])
    return [Task(str(n), {"ticket": n, "kind": kind, "text": text}) for n, kind, text in drawn]


Tickets = tool_env(
    [read, route, thank, delete],
    score,
    prompt="Handle ticket {ticket}.",
    tasks=tasks,
    gold=gold,
    irreversible=[delete],
)
