"""Times `agent-rl loops` on made-up logs of two sizes, and shows that its memory does not grow.

Usage: python benchmarks/loops.py [--episodes=100000]

An episode has ten tool calls, each with 200 characters of reply and 300 of result. One in ten loops.
"""

import argparse
import json
import os
import pathlib
import random
import subprocess
import sys
import tempfile
import time

TURNS = 10
DISTINCT_EPISODES = 200
TEXT = "the order refund has not shipped yet so I will look up customer address and check payment"


def exchanges(index):
    """Each turn's reply, arguments and result."""
    draw = random.Random(index)
    for turn in range(TURNS):
        reply, result = (" ".join(draw.choices(TEXT.split(), k=size))[:size] for size in (200, 300))
        yield reply, {"order": index, "page": min(turn, 5) if index % 10 == 0 else turn}, result


def openai(index):
    messages = [{"role": "user", "content": "Refund my order."}]
    for turn, (reply, arguments, result) in enumerate(exchanges(index)):
        function = {"name": "read", "arguments": json.dumps(arguments)}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": reply, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return {"messages": messages}


def anthropic(index):
    messages = [{"role": "user", "content": "Refund my order."}]
    for turn, (reply, arguments, result) in enumerate(exchanges(index)):
        call = {"type": "tool_use", "id": f"toolu_{turn}", "name": "read", "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": call["id"], "content": result}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": reply}, call]})
        messages.append({"role": "user", "content": [answer]})
    return {"messages": messages}


def sharegpt(index):
    turns = [{"from": "human", "value": "Refund my order."}]
    for reply, arguments, result in exchanges(index):
        call = json.dumps({"name": "read", "arguments": arguments})
        turns.append({"from": "gpt", "value": f"{reply}<tool_call>{call}</tool_call>"})
        turns.append({"from": "observation", "value": result})
    return {"conversations": turns}


def write_log(path, form, episodes):
    """ShareGPT is saved as one array, as it usually is, and the others as lines."""
    records = [json.dumps(form(index)) for index in range(DISTINCT_EPISODES)]
    opening, separator, closing = "[,]" if form is sharegpt else ("", "\n", "\n")
    with path.open("w") as file:
        for index in range(episodes):
            file.write((separator if index else opening) + records[index % DISTINCT_EPISODES])
        file.write(closing)


def measure(path):
    """The command's answer, its wall and CPU seconds, and its peak memory in MB."""
    code = "import sys; from agent_rl.commands import main; sys.exit(main())"
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", code, "loops", path, "--json"], stdout=subprocess.PIPE
    ) as run:
        counts = json.load(run.stdout)
        usage = os.wait4(run.pid, 0)[2]
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return counts, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    largest = parser.parse_args().episodes
    print("format      episodes  file MB  wall s   CPU s  peak MB")
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "log.json")
        for form in (openai, anthropic, sharegpt):
            for episodes in (max(1, largest // 50), largest):
                write_log(path, form, episodes)
                counts, wall, cpu, peak = measure(path)
                assert (counts["episodes"], counts["looped"]) == (episodes, len(range(0, episodes, 10)))
                size = path.stat().st_size / 1e6
                row = f"{form.__name__:<10} {episodes:>9,} {size:>8.0f} {wall:>7.1f} {cpu:>7.1f} {peak:>8.0f}"
                print(row, flush=True)


if __name__ == "__main__":
    main()
