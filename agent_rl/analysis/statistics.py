"""What a set of episodes scores, with 95% intervals."""

import collections
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from agent_rl.analysis.intervals import Interval, clustered_mean
from agent_rl.analysis.loops import find_loops
from agent_rl.episode import End, Episode
from agent_rl.text import printable

MEASURES = (
    "success", "completion", "reward", "finish_rate", "turns", "loop_rate", "cycle_rate", "text_loop_rate",
)  # fmt: skip
COSTS = ("executor_calls", "irreversible_errors")
"""What an episode of a decision method also has. They are counts, and never shown as percentages."""


def measure(episode: Episode) -> dict[str, float]:
    """One episode's `MEASURES`, its `longest_run` and `COSTS`, its `reward/NAME`s and its `env/NAME`s."""
    loops = find_loops(episode.messages)
    values = {
        "success": episode.success,
        "completion": episode.completion,
        "reward": episode.reward,
        "finish_rate": episode.end == End.DONE,
        "turns": len(episode.turns),
        "loop_rate": loops.looped,
        "cycle_rate": loops.cycled,
        "text_loop_rate": loops.text_looped,
        "longest_run": loops.longest_run,
    }
    costs = COSTS if "executor_calls" in episode.metrics else ()
    values |= {name if name in costs else f"env/{name}": value for name, value in episode.metrics.items()}
    values |= {f"reward/{name}": value for name, value in episode.rewards.items()}
    return {key: float(value) for key, value in values.items() if math.isfinite(value)}


def reward_columns(keys: Iterable[str]) -> dict[str, str]:
    """The titles of `reward`, and of each `reward/NAME` among `keys` if there are several."""
    names = [key for key in dict.fromkeys(keys) if re.fullmatch(r"reward/[^/]*(?<!_interval)", key)]
    return {"reward": "Reward"} | {key: printable(key.removeprefix("reward/")) for key in names if names[1:]}


def bounds(key: str, values: Sequence[float]) -> Interval | None:
    """(0, 1) if the measure is a share. Rewards and metrics count as one when all their values could be."""
    return (
        (0.0, 1.0)
        if key not in ("turns", "executor_calls") and all(0 <= value <= 1 for value in values)
        else None
    )


def pass_at_k(samples: int, successes: int, k: int) -> float:
    """The chance that k of a task's samples, drawn without replacement, include a success."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)


def summarize(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Counts, and means over episodes with `KEY_interval` beside each, as a flat JSON object.

    Episodes in which something other than the agent broke count in `failed` and nowhere else, not even in
    `episodes`. What cannot be estimated is None. Those that start from a recorded prefix have keys of their
    own, and are in the other means only if there are no other episodes.
    """
    replayed = [episode for episode in episodes if episode.task.prefix]
    fresh = [episode for episode in episodes if not episode.task.prefix]
    scored = [episode for episode in fresh or replayed if not episode.failed]
    values: dict[str, dict[str, list[float]]] = collections.defaultdict(dict, {key: {} for key in MEASURES})
    for episode in scored:
        for key, value in measure(episode).items():
            values[key].setdefault(episode.task.id, []).append(value)
    outcomes = values["success"]
    summary: dict[str, Any] = {
        "episodes": len(scored),
        "failed": sum(episode.failed and episode.end != End.DIVERGED for episode in episodes),
        "tasks": len(outcomes),
        "longest_run": int(max(map(max, values.pop("longest_run", {}).values()), default=0)),
    }
    cut = [turn.truncated for episode in scored for turn in episode.turns]
    summary["truncated_replies"] = sum(cut) / len(cut) if cut else None
    samples = max(map(len, outcomes.values()), default=0)
    if samples > 1:
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
            values[f"pass_at_{k}"] = {
                task: [pass_at_k(len(tries), int(sum(tries)), k)]
                for task, tries in outcomes.items()
                if len(tries) >= k
            }
    if replayed:
        summary["diverged"] = sum(episode.end == End.DIVERGED for episode in replayed)
        summary["recovery_episodes"] = sum(not episode.failed for episode in replayed)
        recovered, relapsed = values["recovery_rate"], values["relapse_rate"]
        for episode in replayed:
            if not episode.failed:
                recovered.setdefault(episode.task.id, []).append(float(episode.success))
                relapsed.setdefault(episode.task.id, []).append(
                    float(bool(find_loops(episode.messages).spans))
                )
    for key, by_task in values.items():
        clusters = list(by_task.values())
        limits = bounds(key, [value for cluster in clusters for value in cluster])
        mean, interval = clustered_mean(clusters, limits) if clusters else (None, None)
        if key in COSTS and interval:
            interval = (max(0.0, interval[0]), interval[1])
        summary[key], summary[f"{key}_interval"] = mean, list(interval) if interval else None
    return summary
