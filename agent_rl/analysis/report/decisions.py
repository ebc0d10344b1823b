"""The report's part on decision models: their measures, their reliability, and the gate's trade-off."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from agent_rl.analysis.intervals import wilson
from agent_rl.analysis.report.charts import Axis, Chart
from agent_rl.analysis.report.figures import Arms
from agent_rl.data.runs import Row, StoredRun, number

_COLUMNS = {
    "success": ("Success", ".1%"),
    "executor_calls": ("Executor calls", ".2f"),
    "irreversible_errors": ("Irreversible errors", ".3f"),
    "bank_accuracy": ("Accuracy, bank", ".1%"),
    "visited_accuracy": ("Accuracy, visited", ".1%"),
    "brier": ("Brier score", ".3f"),
    "calibration_error": ("Calibration error", ".3f"),
    "reorder_agreement": ("Same if reordered", ".1%"),
}
_EARLIER = {"executor": "The executor alone", "base": "Before training", "warm_start": "After the warm start"}
_PERCENT = Axis.covering(0, 100)


@dataclasses.dataclass(frozen=True)
class Table:
    titles: list[str]
    rows: list[tuple[str, list[str]]]
    model_labelled: bool


def _coldest(runs: Sequence[StoredRun], stage: str | None = None) -> list[Row]:
    """Each run's test row at its lowest temperature, after `stage` or at its end."""
    tests = (run.tests(stage) if stage else run.results() for run in runs)
    return [rows[min(rows)] for rows in tests if rows and "executor_calls" in rows[min(rows)]]


def _mean(rows: Sequence[Row], key: str) -> float | None:
    values = [value for row in rows if (value := number(row.get(key))) is not None]
    return float(np.mean(values)) if values else None


def _entries(row: Row, key: str, *fields: str) -> list[Row]:
    """Those of a logged list's objects that have a number in each of `fields`."""
    entries = row[key] if isinstance(row.get(key), list) else ()
    return [e for e in entries if isinstance(e, dict) and all(number(e.get(f)) is not None for f in fields)]


def decision_table(arms: Arms) -> Table | None:
    """The first such arm's earlier stages, and each arm's result."""
    if not (runs := next((runs for runs in arms.values() if _coldest(runs, "executor")), None)):
        return None
    last = {row["stage"] for row in _coldest(runs)}
    groups = [(name, _coldest(runs, stage)) for stage, name in _EARLIER.items() if stage not in last]
    groups += [(name, _coldest(runs)) for name, runs in arms.items()]
    cells = [
        (
            name,
            [
                "–" if (m := _mean(rows, key)) is None else format(m, style)
                for key, (_, style) in _COLUMNS.items()
            ],
        )
        for name, rows in groups
        if rows
    ]
    labelled = any(row.get("label_source") == "model-labelled" for _, rows in groups for row in rows)
    return Table([title for title, _ in _COLUMNS.values()], cells, labelled)


def decision_charts(arms: Arms) -> list[Chart]:
    charts = []
    if curves := {name: curve for name, runs in arms.items() if (curve := _reliability(runs))}:
        charts.append(
            Chart("Reliability: accuracy (%)", curves, _PERCENT, _PERCENT, 1, "confidence (%)", True)
        )
    for key, title, scale in (
        ("success", "Success (%)", 100),
        ("irreversible_errors", "Irreversible errors", 1),
    ):
        if curves := {name: curve for name, runs in arms.items() if (curve := _trade_off(runs, key, scale))}:
            points = np.concatenate(list(curves.values()))
            x, y = Axis.covering(0, points[:, 0].max()), Axis.covering(points[:, 1].min(), points[:, 1].max())
            charts.append(Chart(f"{title} as the gate moves", curves, x, y, 1, "executor calls"))
    return charts


def _reliability(runs: Sequence[StoredRun]) -> list[list[float]]:
    """The seeds' bins are pooled."""
    pooled = collections.defaultdict(list)
    for row in _coldest(runs):
        for entry in _entries(row, "reliability", "bin", "confidence", "accuracy", "count"):
            pooled[entry["bin"]].append([entry["confidence"], entry["accuracy"], max(1, entry["count"])])
    curve = []
    for _, entries in sorted(pooled.items()):
        *means, counts = np.array(entries).T
        confidence, accuracy = np.average(means, axis=1, weights=counts)
        curve.append([100 * x for x in (confidence, accuracy, *wilson(accuracy, counts.sum()))])
    return curve


def _trade_off(runs: Sequence[StoredRun], key: str, scale: int) -> list[list[float]]:
    """A point for each threshold, for the fitted gate, and for the executor alone."""
    groups = collections.defaultdict(list)
    for row in _coldest(runs):
        for entry in _entries(row, "gate_curve", "threshold"):
            groups[entry["threshold"]].append(entry)
    ends = [_coldest(runs), _coldest(runs, "executor")] if groups else []
    means = ((_mean(rows, "executor_calls"), _mean(rows, key)) for rows in (*groups.values(), *ends))
    return sorted(
        [calls, *[scale * value] * 3] for calls, value in means if calls is not None and value is not None
    )
