"""Short ways to write logs, and to say what was read from them."""

import json

from agent_rl.data.logs.reader import read_episodes

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"type": "function", "function": {"name": "tide", "description": "Looks.", "parameters": SCHEMA}}
ASK = {"role": "user", "content": "Tide?"}


def said(content, role="assistant", **more):
    return {"role": role, "content": content, **more}


def call(port, call_id=None, name="tide"):
    function = {"name": name, "arguments": json.dumps({"port": port})}
    return {"id": call_id, "type": "function", "function": function}


def calling(*calls, content="", **more):
    return said(content, tool_calls=list(calls), **more)


def result(content, call_id=None, **more):
    return said(content, "tool", tool_call_id=call_id, **more)


def outline(episode):
    """A line for each message. A result shows the arguments of the call that it answers."""
    lines, arguments = [], {}
    for message in episode.messages:
        parts = [f"{message['role']}:"]
        parts += ["(masked)"] if message.get("weight") == 0 else []
        parts += [f"<{message['reasoning_content']}>"] if "reasoning_content" in message else []
        parts += [arguments[message["tool_call_id"]]] if message["role"] == "tool" else []
        parts.append(message["content"])
        for made in message.get("tool_calls", ()):
            arguments[made["id"]] = made["function"]["arguments"]
            parts.append(made["function"]["name"] + arguments[made["id"]])
        lines.append(" ".join(filter(None, parts)))
    return lines


def read(folder, *values, format=None):
    """The episodes in these values, which come before one good record, and the faults."""
    path, faults = folder / "log.jsonl", []
    good = [] if format else [{"messages": [ASK]}]
    path.write_text("".join(json.dumps(value) + "\n" for value in [*values, *good]))
    episodes = list(read_episodes(path, faults.append, format))
    return episodes[: len(episodes) - len(good)], [fault.removeprefix(f"{path}:") for fault in faults]


def only(folder, value):
    episodes, faults = read(folder, value)
    assert (len(episodes), faults) == (1, [])
    return episodes[0]


def fault(folder, value):
    episodes, faults = read(folder, value)
    assert (episodes, len(faults)) == ([], 1) and faults[0].startswith("1: ")
    return faults[0]
