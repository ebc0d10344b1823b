"""Chooses the report's learning curves."""

import dataclasses
import json
from collections.abc import Mapping, Sequence

from agent_rl.analysis.report.charts import Chart, chart
from agent_rl.analysis.report.viewer import clip
from agent_rl.analysis.statistics import reward_columns
from agent_rl.data.runs import Row, StoredRun, number, stage_order

MAX_OTHER_CHARTS = 60

_VALIDATION = {
    "success": "Success",
    "completion": "Completion",
    "loop_rate": "Call loops",
    "reward": "Reward",
}
_TRAINING = {
    "reward": "Reward",
    "success": "Success",
    "loop_rate": "Call loops",
    "looping_negative_advantage": "Loops with a negative advantage",
    "flat_groups": "Groups with equal rewards",
    "entropy": "Entropy (nats per token)",
    "teacher_kl": "KL to the teacher (nats per token)",
    "teacher_lift": "Teacher lift",
    "skill_share": "Episodes graded with a skill",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
}
_SHARES = {"success", "completion", "loop_rate", "looping_negative_advantage", "flat_groups", "skill_share"}

Arms = Mapping[str, Sequence[StoredRun]]


def validation_charts(arms: Arms) -> list[Chart]:
    """A row of charts for each temperature."""
    temperatures = {row["temperature"] for runs in arms.values() for run in runs for row in run.evals}
    charts = []
    for temperature in sorted(temperatures, reverse=True):
        rows = {name: [validation_rows(run, temperature) for run in runs] for name, runs in arms.items()}
        for key, title in _VALIDATION.items():
            charts.append(chart(f"{title} at temperature {temperature:g}", key, rows, percent=key in _SHARES))
    return _marked(charts, arms, 2)


def validation_rows(run: StoredRun, temperature: float) -> list[Row]:
    """The method's rows. Its step 0 is where the stage before it ended."""
    rows = [
        row for row in run.evals if row.get("split") == "validation" and row["temperature"] == temperature
    ]
    return [row if row["stage"] == run.method else {**row, "step": 0} for row in rows]


def training_charts(arms: Arms) -> tuple[list[Chart], list[Chart]]:
    """The main curves, and one for every other number that was logged, such as a user's own loss term."""
    warm_start, method = (
        {
            name: [[row for row in run.metrics if stage_order(row["stage"]) == order] for run in runs]
            for name, runs in arms.items()
        }
        for order in (1, 2)
    )
    rows = (row for seeds in method.values() for rows in seeds for row in rows)
    logged = {key for row in rows for key, value in row.items() if number(value) is not None}
    titles = {key: f"Reward: {title}" for key, title in reward_columns(sorted(logged)).items()} | _TRAINING
    main = [chart(title, key, method, percent=key in _SHARES) for key, title in titles.items()]
    early = _marked([chart("Loss in the warm start", "loss", warm_start)], arms, 1)
    others = sorted(logged - {"step", *titles})[:MAX_OTHER_CHARTS]
    return _marked(main, arms, 2) + early, _marked([chart(key, key, method) for key in others], arms, 2)


def changes(arms: Arms) -> list[Row]:
    """The keys that were changed on resuming, each with a `text` that says so."""
    return [
        change | {"text": f"{name}, seed {run.seed}: {_describe(change)}"}
        for name, runs in arms.items()
        for run in runs
        for change in run.changes
    ]


def _describe(change: Row) -> str:
    old, new = (clip(json.dumps(change[side]), 400) for side in ("old", "new"))
    return f"{change['key']} from {old} to {new} after step {change['step']} of {change['stage']}"


def _marked(charts: Sequence[Chart | None], arms: Arms, order: int) -> list[Chart]:
    """The charts of one stage, with a mark at each change within it."""
    texts: dict[int, list[str]] = {}
    for change in changes(arms):
        if stage_order(change["stage"]) == order:
            texts.setdefault(change["step"], []).append(change["text"])
    marks = [(step, "\n".join(lines)) for step, lines in texts.items()]
    return [
        dataclasses.replace(one, changes=[mark for mark in marks if mark[0] <= one.x.ticks[-1]])
        for one in filter(None, charts)
    ]
