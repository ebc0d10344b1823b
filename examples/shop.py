"""Look up a price and work out a bill: agent-rl play --env=examples.shop:Shop"""

from agent_rl import Task
from agent_rl.envs import ToolError, tool_env

PRICES = {"apple": 3, "pear": 4, "plum": 2, "melon": 9}
COUNTS = {"train": range(1, 20), "validation": range(20, 25), "test": range(25, 30)}


def price(item: str) -> int:
    """The price of one item."""
    if item not in PRICES:
        raise ToolError(f"We sell {', '.join(PRICES)}.")
    return PRICES[item]


def score(task: Task, state: dict, reply: str) -> bool:
    return reply.strip() == str(int(task.data["count"]) * PRICES[task.data["item"]])


def tasks(split: str) -> list[Task]:
    return [Task(f"{n}-{item}", {"item": item, "count": n}, item) for item in PRICES for n in COUNTS[split]]


Shop = tool_env([price], score, prompt="What is the bill for {count} x {item}? Give a number.", tasks=tasks)
