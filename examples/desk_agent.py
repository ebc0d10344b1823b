"""An agent with a loop of its own, written for OpenAI's API. Only its tools, the desk, come from agent_rl.

python -m examples.desk_agent BASE_URL LOG [COUNT] plays COUNT training and test tasks, and logs them.
"""

import json
import sys

import openai

from agent_rl import Action, Task
from agent_rl.envs.desk import Desk

MAX_TURNS = 6


def tasks(split: str) -> list[Task]:
    return Desk().tasks(split)


def solve(task: Task, client: openai.OpenAI) -> tuple[list[dict], dict]:
    """The conversation and its outcome."""
    desk = Desk()
    start = desk.reset(task)
    messages = list(start.messages)
    for _ in range(MAX_TURNS):
        response = client.chat.completions.create(
            model="agent", messages=messages, tools=start.tools, temperature=0, max_tokens=20
        )
        reply = response.choices[0].message.model_dump(exclude_none=True)
        step = desk.step(Action.from_message(reply))
        messages.append(reply)
        for call, result in zip(reply.get("tool_calls", ()), step.observation, strict=True):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        if step.done:
            break
    return messages, {"success": bool(step.success), "completion": step.completion}


def run(task: Task, base_url: str) -> dict:
    """All that training needs: the agent, pointed at `base_url`."""
    with openai.OpenAI(base_url=base_url, api_key="unused") as client:
        return solve(task, client)[1]


def main(base_url: str, log: str, count: str = "100") -> None:
    with openai.OpenAI(base_url=base_url, api_key="unused") as client, open(log, "w") as file:
        for task in tasks("train")[: int(count)] + tasks("test")[: int(count)]:
            messages, outcome = solve(task, client)
            print(json.dumps({"task_id": task.id, "messages": messages, **outcome}), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
