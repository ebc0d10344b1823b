"""Usage: agent-rl evaluate [--model=RUN_OR_NAME] [--config=NAME_OR_FILE] [--config.KEY=VALUE ...]

Scores a run, a model, an endpoint or the environment's expert on held-out tasks, with 95% intervals. A run
folder brings its own config, and nothing is written into it.
"""

import json
import sys
from collections.abc import Sequence
from typing import Any

from absl import flags as absl_flags

from agent_rl.commands import acting
from agent_rl.errors import UsageError
from agent_rl.text import printable
from agent_rl.versions import stamped

_SHARES = {
    "success": "Success",
    "completion": "Completion",
    "finish_rate": "Finish rate",
    "loop_rate": "Loop rate",
    "cycle_rate": "Cycle rate",
    "text_loop_rate": "Text loop rate",
    "recovery_rate": "Recovery rate",
    "relapse_rate": "Relapse rate",
    "bank_accuracy": "Accuracy on the question bank",
    "visited_accuracy": "Accuracy on visited states",
    "after_mistake_accuracy": "Accuracy after a mistake",
    "after_mistake_share": "States after a mistake",
    "reorder_agreement": "Same answer when reordered",
}


def define(flags: absl_flags.FlagValues) -> None:
    acting.define(flags)
    absl_flags.DEFINE_enum("split", "test", ["test", "validation"], "The tasks to play.", flag_values=flags)
    absl_flags.DEFINE_bool("json", False, "Print one JSON object and no table.", flag_values=flags)
    absl_flags.DEFINE_string("out", None, "A new JSON Lines file for the episodes.", flag_values=flags)


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    player = acting.player(flags, arguments)
    from agent_rl import hosts
    from agent_rl.data import storage
    from agent_rl.runs import inference

    config = player.config
    if not config.eval.temperatures:
        raise UsageError("eval.temperatures is empty, so there is nothing to play. Name one, such as 0.")
    out = storage.absolute(flags.out) if flags.out else None
    if out and player.run and out.is_relative_to(player.run):
        raise UsageError(f"Evaluation leaves a run as it is. Choose an --out outside {player.run}.")
    if out and out.exists() and (out.is_dir() or out.stat().length):
        raise UsageError(f"{out} exists. Choose a new file for --out, or delete it.")

    def claim_out() -> None:
        """If it cannot be written, that shows before the episodes are played."""
        if out:
            hosts.on_first(lambda: storage.replace(out, ""))

    rows, played = player.evaluate(flags.split, claim_out)
    if not hosts.is_first():
        return
    env = config.env.harness or config.env.name
    if flags.json:
        results = [json.loads(storage.json_line(row)) for row in rows]
        document = {"player": player.name, "env": env, "split": flags.split, "results": results}
        print(json.dumps(stamped(document)))
    else:
        print(f"{env}, {flags.split} tasks, played by {player.name}\n\n{_table(rows)}")
    for warning in inference.warnings([episode for _, episode in played], config):
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    if out:
        records = ({"split": flags.split, "temperature": t, **episode.to_record()} for t, episode in played)
        storage.replace(out, "".join(map(storage.json_line, records)))


def _table(rows: Sequence[dict[str, Any]]) -> str:
    keys = dict.fromkeys(key for row in rows for key in row)
    shares = [(key, label) for key, label in _SHARES.items() if key in keys]
    shares[1:1] = [
        (key, key.replace("pass_at_", "pass@")) for key in keys if key.removeprefix("pass_at_").isdigit()
    ]
    lines = [
        *([["Actor", *(row["actor"] for row in rows)]] if "actor" in keys else []),
        ["Temperature", *(f"{row['temperature']:g}" for row in rows)],
        *([key.title(), *(str(row[key]) for row in rows)] for key in ("tasks", "episodes")),
        *([f"{label}, %", *(_cell(row, key, 100, 1) for row in rows)] for key, label in shares),
        *([key.title(), *(_cell(row, key, 1, 2) for row in rows)] for key in ("turns", "reward")),
    ]
    shown = {"temperature", "tasks", "episodes", "failed", "longest_run", "turns", "reward", *dict(shares)}
    shown |= {"actor", "reliability", "gate_curve"}
    for key in keys:  # The environment's own measures, and a chooser's.
        if key not in shown and not key.endswith("_interval"):
            digits = 3 if "actor" in keys else 2
            lines.append([printable(key), *(_cell(row, key, 1, digits) for row in rows)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    return f"{table}\n\n95% intervals are in brackets."


def _cell(row: dict[str, Any], key: str, scale: int, digits: int) -> str:
    if key == "label_source":
        return row[key]
    if not isinstance(row.get(key), int | float):
        return "-"
    if type(row[key]) is int and scale == 1:
        return str(row[key])
    mean, *bounds = (
        f"{scale * value:z.{digits}f}" for value in [row[key], *(row.get(f"{key}_interval") or ())]
    )
    return f"{mean} [{', '.join(bounds)}]" if bounds else mean
