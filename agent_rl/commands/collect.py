"""Usage: agent-rl collect --config=NAME_OR_FILE --policy=expert|model|endpoint --out=FILE.jsonl [...]

Records episodes of the training tasks, for --config.sft.data. The same command resumes. A higher --max-tasks,
more --samples or another --keep play only what is missing.

With a decision method's config it records the harness's decisions, for --config.decision.data.
"""

import math
from collections.abc import Callable, Sequence

from absl import flags as absl_flags

from agent_rl.commands import acting
from agent_rl.episode import Episode
from agent_rl.errors import UsageError


def define(flags: absl_flags.FlagValues) -> None:
    acting.define(flags)
    absl_flags.DEFINE_string("out", None, "FILE.jsonl, or tfds:NAME for a dataset.", flag_values=flags)
    absl_flags.DEFINE_integer("max-tasks", None, "Play only this many training tasks.", 1, flag_values=flags)
    absl_flags.DEFINE_integer("samples", 1, "Episodes for each task.", 1, flag_values=flags)
    absl_flags.DEFINE_float("temperature", 0.7, "Temperature of sampling.", 0, 100, flag_values=flags)
    absl_flags.DEFINE_string(
        "keep",
        None,
        "The episodes to write: success, all, or the least reward. By default success, or all for decisions.",
        flag_values=flags,
    )


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    if not flags.out:
        raise UsageError(
            "Name the output: agent-rl collect --config=tiny --policy=expert --out=expert.jsonl."
        )
    keep, player = flags.keep is not None and _filter(flags.keep), acting.player(flags, arguments)
    keep = keep or _filter("all" if player.config.decides else "success")
    from agent_rl.runs.collection import collect  # Importing JAX takes seconds.

    collect(player, flags.out, flags["max-tasks"].value, flags.samples, flags.temperature, keep)


def _filter(keep: str) -> Callable[[Episode], bool]:
    if keep in ("success", "all"):
        return lambda episode: episode.success or keep == "all"
    try:
        least = float(keep)
    except ValueError:
        least = math.nan
    if math.isnan(least):
        raise UsageError(f"--keep is success, all, or the least reward to keep, not {keep!r}.")
    return lambda episode: episode.reward >= least
