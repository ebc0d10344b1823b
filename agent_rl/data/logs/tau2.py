"""The simulations of tau2-bench, as the agent saw them."""

from collections.abc import Iterator
from typing import Any

from agent_rl.data.logs import chat
from agent_rl.data.logs.interface import Record, RecordFormat


def claims(value: dict[str, Any]) -> bool:
    if "messages" in value:
        return "reward_info" in value and "task_id" in value
    runs = value.get("simulations")
    return isinstance(runs, list) and all(isinstance(run, dict) and "task_id" in run for run in runs[:1])


def split(results: dict[str, Any]) -> Iterator[dict[str, Any]]:
    environment = (results.get("info") or {}).get("environment_info") or {}
    for simulation in [results] if "messages" in results else results["simulations"]:
        yield {"simulation": simulation, "environment": environment}


def _seen(logged: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The simulated user has tools too, whose calls and results the agent never sees."""
    for index, message in enumerate(logged):
        role = message.get("role")
        if role == "tool":
            for result in message.get("tool_messages") or [message]:
                if result.get("requestor") != "user":
                    call_id = result.get("id") or result.get("tool_call_id")
                    yield {"role": role, "tool_call_id": call_id, "content": result["content"]}
        elif role == "assistant":
            raw = message.get("raw_data") or {}
            reply = (raw["choices"][0] if raw.get("choices") else raw).get("message") or {}
            is_greeting = index == 0 and not raw and not message.get("tool_calls")  # The benchmark wrote it.
            yield {
                "reasoning_content": reply.get("reasoning_content"),
                "weight": 0 if is_greeting else None,
            } | message
        elif not (role == "user" and message.get("tool_calls")):
            yield message


def read(part: dict[str, Any]) -> Record:
    simulation, environment = part["simulation"], part["environment"]
    if simulation.get("ticks"):
        raise ValueError("a full-duplex simulation, in which both sides speak at once, has no turns")
    messages = chat.messages(list(_seen(simulation["messages"] or [])))
    policy = simulation.get("system") or simulation.get("policy") or environment.get("policy")
    if policy and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": policy})
    tools = [
        {"name": name, "description": tool.get("doc"), "parameters": tool.get("params")}
        for name, tool in (environment.get("tool_defs") or {}).items()
    ]
    record = {"messages": messages, "tools": tools or simulation.get("tools"), **chat.outcome(simulation)}
    if (reward := (simulation.get("reward_info") or {}).get("reward")) is not None:
        record |= {"reward": reward, "completion": reward, "success": abs(reward - 1) <= 1e-6}
    return record


FORMAT = RecordFormat("tau2", claims, read, split)
