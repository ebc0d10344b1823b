"""Usage: agent-rl loops FILE... [--json]

Finds loops in any agent's logs: OpenAI chat, Anthropic content blocks, ShareGPT or agent_rl's episodes, as
JSON Lines or a JSON array, gzipped or not. FILE may be a folder of logs, or a run folder.
"""

import json
import sys
from collections.abc import Sequence
from typing import Any

from absl import flags as absl_flags

from agent_rl.analysis.logs import read_episodes
from agent_rl.analysis.loops import count_loops
from agent_rl.errors import UsageError

MAX_NAMED_LINES = 100


def define(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=flags)
    absl_flags.DEFINE_bool(
        "same_observation",
        False,
        "Count a repeated tool call only if its result did not change, as for polling or scrolling.",
        flag_values=flags,
    )


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    if not arguments:
        raise UsageError("Name a log file or a folder: agent-rl loops FILE [--json].")
    bad_lines = 0

    def skip(message: str) -> None:
        nonlocal bad_lines
        bad_lines += 1
        if bad_lines <= MAX_NAMED_LINES:
            print(f"Skipped {_printable(message)}", file=sys.stderr)
        elif bad_lines == MAX_NAMED_LINES + 1:
            print("Further bad lines are only counted.", file=sys.stderr)

    episodes = (episode for path in arguments for episode in read_episodes(path, skip))
    counts = count_loops(episodes, same_observation=flags.same_observation)
    counts["bad_lines"] = bad_lines
    print(json.dumps(counts) if flags.json else _describe(counts))


def _describe(counts: dict[str, Any]) -> str:
    lines = [
        f"Episodes           {counts['episodes']:>9,}",
        f"  with a call loop {counts['looped']:>9,}  {counts['loop_rate']:6.1%}",
        f"  with a cycle     {counts['cycled']:>9,}  {counts['cycle_rate']:6.1%}",
        f"  with a text loop {counts['text_looped']:>9,}  {counts['text_loop_rate']:6.1%}",
        f"Longest run        {counts['longest_run']:>9,}",
        f"Bad lines skipped  {counts['bad_lines']:>9,}",
    ]
    if counts["worst"]:
        lines.append("\nLongest loops")
        lines += [_printable(f"{w['repeats']:>6} x {w['action']}  [{w['task']}]") for w in counts["worst"]]
    return "\n".join(lines)


def _printable(text: str) -> str:
    """Logs may hold terminal escapes, which must not reach the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
