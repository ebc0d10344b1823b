"""Reads made-up logs, and spells the messages that they should give."""

import json

from agent_rl.data.logs.reader import read_episodes
from agent_rl.errors import UsageError


def read(folder, *values, format=None):
    """The episodes and the faults of a file with these lines."""
    path, episodes, faults = folder / "log.jsonl", [], []
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    try:
        episodes += read_episodes(path, faults.append, format)
    except UsageError:
        assert faults
    return episodes, [fault.removeprefix(f"{path}:") for fault in faults]


def conversations(folder, *values, format=None):
    episodes, faults = read(folder, *values, format=format)
    assert not faults
    return [messages(episode) for episode in episodes]


def messages(episode):
    """Without call ids, once it is checked that the results follow in the order of their calls."""
    found, waiting = [], []
    for message in map(dict, episode.messages):
        if message["role"] == "tool":
            assert message.pop("tool_call_id") == waiting.pop(0)
        if calls := message.get("tool_calls"):
            waiting = [call["id"] for call in calls]
            message["tool_calls"] = [
                (c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls
            ]
        found.append(message)
    return found


def outcome(episode):
    return episode.task.id, episode.success, episode.reward


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def result(text):
    return {"role": "tool", "content": text}


def reply(text="", *calls, thought=None, weight=None):
    optional = {"reasoning_content": thought, "tool_calls": list(calls) or None, "weight": weight}
    return {"role": "assistant", "content": text} | {k: v for k, v in optional.items() if v is not None}


def call(id, name, **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "description": "The tide.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TIDE}]
HULL, LEITH = ("tide", {"port": "Hull"}), ("tide", {"port": "Leith"})
BOTH = [user("Tides?"), reply("Both.", HULL, LEITH, thought="Two ports."), result("noon"), result("six")]
"""What each format's example of parallel calls gives. The logs have the results in the other order."""
