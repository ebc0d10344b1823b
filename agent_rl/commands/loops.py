"""Usage: agent-rl loops FILE... [--json] [--format=NAME] [--tasks-out=FILE.jsonl]

Finds loops in any agent's logs, saved as JSON Lines or JSON, gzipped or not, or as Parquet. FILE may be a
folder of logs, or a run folder.
"""

import json
import sys
from collections.abc import Sequence
from typing import Any

from absl import flags as absl_flags
from etils import epath

from agent_rl.analysis.loops import count_loops
from agent_rl.analysis.mistakes import Cutter
from agent_rl.data import storage
from agent_rl.data.logs.reader import read_episodes
from agent_rl.data.logs.shapes import format_names
from agent_rl.errors import UsageError
from agent_rl.versions import stamped

MAX_NAMED_LINES = 100


def define(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=flags)
    absl_flags.DEFINE_string(
        "format",
        None,
        f"The logs' format, if not the one that their shape suggests: {', '.join(format_names())}.",
        flag_values=flags,
    )
    absl_flags.DEFINE_bool(
        "same-observation",
        False,
        "Count a repeated tool call only if its result did not change, as for polling or scrolling.",
        flag_values=flags,
    )
    absl_flags.DEFINE_string(
        "tasks-out",
        None,
        "A new .jsonl file for env.mistakes: tasks that start just before each loop's first repeat.",
        flag_values=flags,
    )


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    if not arguments:
        raise UsageError("Name a log file or a folder: agent-rl loops FILE [--json].")
    out = epath.Path(flags["tasks-out"].value).expanduser() if flags["tasks-out"].value else None
    if out and (out.suffix != ".jsonl" or out.exists()):
        raise UsageError(f"--tasks-out must be a new file that ends in .jsonl, unlike {out}.")
    bad_lines = 0

    def skip(message: str) -> None:
        nonlocal bad_lines
        bad_lines += 1
        if bad_lines <= MAX_NAMED_LINES:
            print(f"Skipped {_printable(message)}", file=sys.stderr)
        elif bad_lines == MAX_NAMED_LINES + 1:
            print("Further bad lines are only counted.", file=sys.stderr)

    episodes = (episode for path in arguments for episode in read_episodes(path, skip, flags.format))
    same_observation = bool(flags["same-observation"].value)
    cutter = Cutter(same_observation)
    counts = count_loops(cutter.watch(episodes) if out else episodes, same_observation=same_observation)
    counts["bad_lines"] = bad_lines
    if out:
        _write_tasks(cutter, out)
        counts |= {"tasks_written": len(cutter.lines), "unnamed_loops": cutter.unnamed}
    print(json.dumps(stamped(counts)) if flags.json else _describe(counts))


def _write_tasks(cutter: Cutter, out: epath.Path) -> None:
    if cutter.unnamed:
        print(
            f"{cutter.unnamed:,} looping episode(s) name no task. Log a task_id with each.", file=sys.stderr
        )
    if not cutter.lines:
        print(f"There are no tasks to cut, so {out} was not written.", file=sys.stderr)
        return
    storage.replace(out, "".join(cutter.lines))


def _describe(counts: dict[str, Any]) -> str:
    lines = [
        f"Episodes           {counts['episodes']:>9,}",
        f"  with a call loop {counts['looped']:>9,}  {counts['loop_rate']:6.1%}",
        f"  with a cycle     {counts['cycled']:>9,}  {counts['cycle_rate']:6.1%}",
        f"  with a text loop {counts['text_looped']:>9,}  {counts['text_loop_rate']:6.1%}",
        f"Longest run        {counts['longest_run']:>9,}",
        f"Bad lines skipped  {counts['bad_lines']:>9,}",
    ]
    if counts.get("tasks_written"):
        lines.append(f"Tasks written      {counts['tasks_written']:>9,}  for --config.env.mistakes")
    if counts["worst"]:
        lines.append("\nLongest loops")
        lines += [_printable(f"{w['repeats']:>6} x {w['action']}  [{w['task']}]") for w in counts["worst"]]
    return "\n".join(lines)


def _printable(text: str) -> str:
    """Logs may hold terminal escapes, which must not reach the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
