"""Usage: agent-rl play --env=NAME [--kwargs=JSON] [--tasks=SOURCE] [--split=train] [--task=0]

Lets you act in an environment.

Type one reply a line. Where there are tools, write a call as name("x", key=1) or as
{"name": "name", "arguments": {"key": 1}}. End a line with a backslash to go on in the next; a block
in ``` fences is one reply too. The last line printed is the outcome, as JSON.
"""

import contextlib
import io
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from absl import flags as absl_flags

from agent_rl.chat.compact import Compact
from agent_rl.chat.json_calls import Llama
from agent_rl.data.tasks import load_tasks
from agent_rl.envs import registry
from agent_rl.envs.faults import EnvError
from agent_rl.envs.host import Host
from agent_rl.episode import Action, Task, Tool
from agent_rl.errors import UsageError
from agent_rl.text import printable
from agent_rl.versions import stamped


def define(flags: absl_flags.FlagValues) -> None:
    names = ", ".join(registry.BUILT_IN)
    absl_flags.DEFINE_string("env", None, f"{names}, or package.module:Class.", flag_values=flags)
    absl_flags.DEFINE_string("kwargs", "{}", "The environment's arguments, as JSON.", flag_values=flags)
    absl_flags.DEFINE_string("tasks", None, "A task file, or another source of tasks.", flag_values=flags)
    absl_flags.DEFINE_string("split", "train", "The split to take the task from.", flag_values=flags)
    absl_flags.DEFINE_integer("task", 0, "The task's index, from 0.", flag_values=flags)


def _show(text: str) -> None:
    print(printable(text), flush=True)


def _replies() -> Iterator[str]:
    lines: list[str] = []
    fenced = False
    while True:
        if sys.stdin.isatty():
            print("... " if lines else "> ", end="", flush=True)
        if not (line := sys.stdin.readline()):
            if sys.stdin.isatty():
                print()
            break
        line = line.rstrip("\r\n").removeprefix("\ufeff")
        fenced ^= line.count("```") % 2 == 1
        lines.append(line if fenced else line.removesuffix("\\"))
        if not fenced and not line.endswith("\\"):
            if (reply := "\n".join(lines)).strip():  # A stray Enter must not end the episode.
                yield reply
            lines = []
    if lines:
        yield "\n".join(lines)


def _parse(reply: str, tools: Sequence[Tool]) -> Action:
    for syntax in (Llama(), Compact(tools)) if tools else ():
        text, calls = syntax.parse(reply.strip())
        if calls:
            return Action(text, calls)
    return Action(reply)


def _play(call: Callable[..., Any], task: Task) -> dict[str, Any]:
    start = call("reset", task)
    for message in start.messages:
        _show(f"[{message['role']}] {message.get('content') or ''}")
    if start.tools:
        _show(Compact(start.tools).listing())
    success, completion, turns, done, rewards = None, None, 0, False, []
    for reply in _replies():
        step = call("step", _parse(reply, start.tools))
        for text in [step.observation] if isinstance(step.observation, str) else step.observation:
            if text:
                _show(text)
        turns, done, success = turns + 1, step.done, step.success
        completion = completion if step.completion is None else step.completion
        rewards += [] if step.reward is None else [step.reward]
        if done:
            break
    success = done and (completion == 1 if success is None else success)
    completion = float(success) if completion is None else completion
    reward = sum(rewards) if rewards else completion
    return {"success": success, "completion": completion, "turns": turns, "reward": reward, "done": done}


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    if arguments or not flags.env:
        raise UsageError("Name the environment with a flag, as in agent-rl play --env=desk. See --help.")
    try:
        kwargs = json.loads(flags.kwargs)
    except ValueError:
        kwargs = None
    if not isinstance(kwargs, dict):
        raise UsageError("""--kwargs must be a JSON object, as in --kwargs='{"level": "hard"}'.""")
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):  # The terminal may lack a task's characters.
            stream.reconfigure(errors="backslashreplace")
    make_env = registry.factory(flags.env, kwargs)
    tasks = load_tasks(flags.tasks, flags.split, make_env)
    if not 0 <= flags.task < len(tasks):
        raise UsageError(f"There is no task {flags.task}. Choose --task from 0 to {len(tasks) - 1}.")
    host = Host(make_env)
    try:
        outcome = _play(host.call, tasks[flags.task])
    except EnvError as error:
        raise UsageError(f"The environment failed: {error}") from error
    finally:
        with contextlib.suppress(EnvError):
            host.call("close")
    print(json.dumps(stamped(outcome)))
