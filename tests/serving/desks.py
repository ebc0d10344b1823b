"""The desk as harnesses for the Messages and Responses APIs. They stream every other reply."""

import json

import openai

from agent_rl import Action
from agent_rl.envs.desk import Desk
from examples.desk_agent import MAX_TURNS


def _opening(desk, task):
    start = desk.reset(task)
    system, *rest = start.messages
    assert system["role"] == "system"
    return system["content"], rest, [tool["function"] for tool in start.tools]


def _step(desk, text, calls):
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return desk.step(Action.from_message({"content": text, "tool_calls": calls}))


def messages(task, base_url):
    import anthropic

    desk = Desk()
    system, history, functions = _opening(desk, task)
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in functions
    ]
    with anthropic.Anthropic(base_url=base_url, api_key="unused") as client:
        for turn in range(MAX_TURNS):
            request = {"model": "agent", "system": system, "messages": history, "tools": tools}
            client.messages.count_tokens(**request)
            if turn % 2:
                with client.messages.stream(**request, max_tokens=20) as stream:
                    reply = stream.get_final_message()
            else:
                reply = client.messages.create(**request, max_tokens=20)
            uses = [block for block in reply.content if block.type == "tool_use"]
            text = "".join(block.text for block in reply.content if block.type == "text")
            step = _step(
                desk, text, [(u.name, u.input.get("INVALID_JSON") or json.dumps(u.input)) for u in uses]
            )
            if step.done:
                break
            results = [
                {"type": "tool_result", "tool_use_id": use.id, "content": result}
                for use, result in zip(uses, step.observation, strict=True)
            ]
            history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return {"success": bool(step.success), "completion": step.completion}


def responses(task, base_url, chain=False):
    desk = Desk()
    system, items, functions = _opening(desk, task)
    request = {"model": "agent", "instructions": system, "max_output_tokens": 20}
    request["tools"] = [{"type": "function", **function} for function in functions]
    with openai.OpenAI(base_url=base_url, api_key="unused") as client:
        for turn in range(MAX_TURNS):
            if turn % 2:
                *_, last = client.responses.create(**request, input=items, stream=True)
                reply = last.response
            else:
                reply = client.responses.create(**request, input=items)
            calls = [item for item in reply.output if item.type == "function_call"]
            step = _step(desk, reply.output_text, [(call.name, call.arguments) for call in calls])
            if step.done:
                break
            results = [
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
                for call, result in zip(calls, step.observation, strict=True)
            ]
            items = results if chain else [*items, *reply.output, *results]
            request |= {"previous_response_id": reply.id} if chain else {}
    return {"success": bool(step.success), "completion": step.completion}


def chained(task, base_url):
    return responses(task, base_url, chain=True)
