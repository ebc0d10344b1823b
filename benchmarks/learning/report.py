"""The tables and curves. One scorer marks both systems' replies."""

import itertools
import pathlib

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from agent_rl.analysis.intervals import crossed_mean
from benchmarks.learning.job import Job, Result, questions, reward
from benchmarks.plot_study import STYLE
from benchmarks.speed.processes import print_table

OURS, PEER = "agent_rl", "TRL"
Arms = dict[tuple[str, str], list[Result]]
"""Each seed's result, by system and type."""


def successes(job: Job, results: list[Result]) -> np.ndarray:
    """[evaluations, seeds, questions]"""
    entries = questions()[job.split]
    return np.array(
        [
            [
                [reward(*pair) for pair in zip(result.replies[step], entries, strict=True)]
                for result in results
            ]
            for step in sorted(results[0].replies)
        ],
        float,
    )


def seconds(results: list[Result]) -> np.ndarray:
    """The mean training time up to each evaluation."""
    return np.array(
        [np.mean([sum(r.seconds[:step]) for r in results]) for step in sorted(results[0].replies)]
    )


def episodes(job: Job, results: list[Result]) -> np.ndarray:
    return np.array(sorted(results[0].replies)) * job.tasks * job.group_size


def _estimate(table: np.ndarray) -> str:
    mean, (low, high) = crossed_mean(table, (-1, 1))
    return f"{100 * mean:+.1f} [{100 * low:+.1f}, {100 * high:+.1f}]"


def print_tables(job: Job, arms: Arms) -> None:
    solved = {arm: successes(job, results) for arm, results in arms.items()}
    counts = episodes(job, next(iter(arms.values())))
    print(f"\nGreedy success in % on {len(questions()[job.split])} {job.split} questions, by episodes.\n")
    rows = [
        [
            ", ".join(arm),
            *(f"{100 * table.mean():.1f}" for table in tables),
            ", ".join(f"{100 * share:.0f}" for share in tables[-1].mean(axis=1)),
            _estimate(tables[-1] - tables[0]),
            f"{seconds(arms[arm])[-1]:.0f}",
        ]
        for arm, tables in solved.items()
    ]
    print_table(["System", *map(str, counts), "By seed", "Gain", "Seconds"], rows)
    rows = []
    for ours, peer in itertools.product(solved, solved):
        if (ours[0], peer[0]) == (OURS, PEER):
            lead, name = solved[ours] - solved[peer], f"{', '.join(ours)} minus {', '.join(peer)}"
            rows.append([name, _estimate(lead[-1]), _estimate(lead[1:].mean(axis=0))])
    if rows:
        print()
        print_table(["Difference", "At the end", "Over the whole curve"], rows)


def plot(job: Job, arms: Arms, path: pathlib.Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 3), layout="constrained")
        by_episodes, by_seconds = figure.subplots(1, 2, sharey=True)
        for (system, dtype), results in arms.items():
            shares = 100 * successes(job, results).mean(axis=2)
            colour, line = "#0072b2" if system == OURS else "#d55e00", "-" if dtype == "bfloat16" else "--"
            for axes, x in ((by_episodes, episodes(job, results)), (by_seconds, seconds(results))):
                axes.plot(x, shares.mean(axis=1), line, color=colour, marker=".", label=f"{system}, {dtype}")
                axes.fill_between(x, shares.min(axis=1), shares.max(axis=1), color=colour, alpha=0.1, lw=0)
        by_episodes.set(xlabel="Episodes", ylabel="Greedy success (%)", title="Mean and range of the seeds")
        by_seconds.set(xlabel="Seconds of training")
        by_seconds.legend(frameon=False)
        figure.savefig(path, metadata={"Date": None})
