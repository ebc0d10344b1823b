"""Compares arms on their test episodes: means, and paired differences from a baseline arm."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from agent_rl.analysis.intervals import Interval, crossed_mean
from agent_rl.analysis.statistics import COSTS, MEASURES, bounds, measure, reward_columns
from agent_rl.data.runs import EpisodeFile, Row, StoredRun, number
from agent_rl.errors import unknown

COLUMNS = {"success": "Success", "completion": "Completion", "loop_rate": "Loop rate"}
DECISION_COLUMNS = {
    "success": "Success",
    "executor_calls": "Executor calls",
    "irreversible_errors": "Irreversible errors",
}


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A mean with its 95% interval, and how many seeds and tasks it rests on."""

    mean: float
    interval: Interval | None
    seeds: int
    tasks: int
    """0 if the runs kept no episodes of the same tasks, so that only their logged means could be used."""


@dataclasses.dataclass(frozen=True)
class Difference(Estimate):
    """An arm minus the baseline, paired by seed and task."""

    within_noise: bool


@dataclasses.dataclass(frozen=True)
class Result:
    """One arm at one temperature. Both mappings are keyed by measure, such as `success`."""

    arm: str
    temperature: float
    means: dict[str, Estimate]
    differences: dict[str, Difference]


@dataclasses.dataclass(frozen=True)
class Training:
    """What an arm played while it trained, over all its steps and seeds."""

    arm: str
    episodes: int
    looping_episodes: int
    looping_negative_advantage: float | None
    """The share of the looping episodes that were pushed down. None if none had an advantage."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`dataclasses.asdict` makes this a JSON object."""

    baseline: str
    results: list[Result]
    training: list[Training]
    notes: list[str]
    """What a reader must know before trusting the figures."""


@dataclasses.dataclass(frozen=True)
class _Scores:
    """One run's result at one temperature."""

    row: Row
    by_task: dict[str, dict[str, float]]
    """For each measure, each task's mean over its samples."""


def compare(arms: Mapping[str, Sequence[StoredRun]], baseline: str | None = None) -> Comparison:
    """Compares the arms that `runs.load_arms` gives. The baseline defaults to the first with a result."""
    if baseline is None:
        baseline = next(
            (name for name, runs in arms.items() if any(map(StoredRun.results, runs))), [*arms][0]
        )
    if baseline not in arms:
        raise unknown("baseline arm", baseline, arms)
    scores = {name: _scores(runs, StoredRun.results) for name, runs in arms.items()}
    results = []
    for temperature in sorted(
        {t for by_temperature in scores.values() for t in by_temperature}, reverse=True
    ):
        for name in sorted(arms, key=lambda name: name != baseline):
            if seeds := scores[name].get(temperature):
                others = scores[baseline].get(temperature, {}) if name != baseline else {}
                results.append(Result(name, temperature, _means(seeds), _differences(seeds, others)))
    played = (_training(name, arms[name]) for name in dict.fromkeys(result.arm for result in results))
    return Comparison(baseline, results, [arm for arm in played if arm.episodes], _notes(arms, results))


def _training(name: str, runs: Sequence[StoredRun]) -> Training:
    """Each step's share weighs as much as it had looping episodes."""
    rows = (row for run in runs if run.results() for row in run.metrics)
    played = [row for row in rows if number(row.get("episodes")) and number(row.get("loop_rate")) is not None]
    looping = np.array([round(row["episodes"] * row["loop_rate"]) for row in played])
    shares = np.array([number(row.get("looping_negative_advantage")) for row in played], dtype=float)
    judged = looping[~np.isnan(shares)].sum()
    share = float(np.nansum(looping * shares) / judged) if judged else None
    return Training(name, sum(row["episodes"] for row in played), int(looping.sum()), share)


def stage_means(runs: Sequence[StoredRun], stage: str) -> dict[float, dict[str, Estimate]]:
    """An arm's test means after an earlier stage, such as `base`, by temperature and measure."""
    return {t: _means(seeds) for t, seeds in _scores(runs, lambda run: run.tests(stage)).items()}


def stage_gains(runs: Sequence[StoredRun], stage: str) -> dict[float, dict[str, Difference]]:
    """An arm's results minus its own after an earlier stage, by temperature and measure."""
    before = _scores(runs, lambda run: run.tests(stage))
    return {
        t: _differences(seeds, before.get(t, {})) for t, seeds in _scores(runs, StoredRun.results).items()
    }


def _scores(
    runs: Sequence[StoredRun], rows: Callable[[StoredRun], dict[float, Row]]
) -> dict[float, dict[int, _Scores]]:
    """What is behind each run's test `rows`, by temperature and seed."""
    scores: dict[float, dict[int, _Scores]] = {}
    for run in runs:
        results = rows(run)
        batches = {t: EpisodeFile(row["stage"], "test", row["step"]) for t, row in results.items()}
        values: dict[float, dict[str, dict[str, list[float]]]] = {t: {} for t in results}
        for batch in set(batches.values()):
            for temperature, episode in run.episodes(batch):
                scored = not episode.failed and not episode.task.prefix
                if temperature is not None and batches.get(temperature) == batch and scored:
                    for key, value in measure(episode).items():
                        values[temperature].setdefault(key, {}).setdefault(episode.task.id, []).append(value)
        for temperature, row in results.items():
            by_task = {
                key: {task: sum(samples) / len(samples) for task, samples in tasks.items()}
                for key, tasks in values[temperature].items()
            }
            scores.setdefault(temperature, {})[run.seed] = _Scores(row, by_task)
    return scores


def _table(runs: Sequence[_Scores], key: str) -> tuple[np.ndarray, int]:
    """[runs, tasks] on the tasks that all runs share, and their count; failing that, [runs, 1] of means."""
    tasks = sorted(set.intersection(*(set(run.by_task.get(key, ())) for run in runs)))
    if tasks:
        return np.array([[run.by_task[key][task] for task in tasks] for run in runs]), len(tasks)
    return np.array([[number(run.row.get(key))] for run in runs], dtype=float), 0


def _keys(seeds: Mapping[int, _Scores]) -> list[str]:
    return [*dict.fromkeys([*MEASURES, *COSTS, *reward_columns(k for s in seeds.values() for k in s.row)])]


def _means(seeds: Mapping[int, _Scores]) -> dict[str, Estimate]:
    return {key: mean for key in _keys(seeds) if (mean := _mean([*seeds.values()], key))}


def _mean(runs: Sequence[_Scores], key: str) -> Estimate | None:
    table, tasks = _table(runs, key)
    if np.isnan(table).any():
        return None
    mean, interval = crossed_mean(table, bounds(key, table.ravel().tolist()))
    if key in ("turns", *COSTS) and interval:
        interval = (max(0.0, interval[0]), interval[1])
    if not tasks and len(runs) == 1:
        logged = runs[0].row.get(f"{key}_interval")
        interval = (logged[0], logged[1]) if logged else None
    return Estimate(mean, interval, len(runs), tasks)


def _differences(arm: Mapping[int, _Scores], baseline: Mapping[int, _Scores]) -> dict[str, Difference]:
    return {key: gap for key in _keys(arm) if (gap := _difference(arm, baseline, key))}


def _difference(arm: Mapping[int, _Scores], baseline: Mapping[int, _Scores], key: str) -> Difference | None:
    # Equal seeds are paired first. The others are independent, so any pairing of them is valid.
    shared = sorted(arm.keys() & baseline.keys())
    spare = zip(sorted(arm.keys() - shared), sorted(baseline.keys() - shared), strict=False)
    pairs = [*((seed, seed) for seed in shared), *spare]
    if not pairs:
        return None
    table, tasks = _table([arm[seed] for seed, _ in pairs] + [baseline[seed] for _, seed in pairs], key)
    if np.isnan(table).any():
        return None
    # A score interval guards against gaps of a whole point, which would hide a steady gain in partial credit.
    is_graded = key.startswith(("completion", "reward")) and not np.isin(table, (0, 1)).all()
    limits = (-1.0, 1.0) if bounds(key, table.ravel().tolist()) else None
    mean, interval = crossed_mean(table[: len(pairs)] - table[len(pairs) :], None if is_graded else limits)
    if limits and interval:
        interval = (max(-1.0, interval[0]), min(1.0, interval[1]))
    return Difference(mean, interval, len(pairs), tasks, interval is None or interval[0] <= 0 <= interval[1])


def _trained_steps(row: Row) -> float:
    """How far the stage had got. The row's `step` is that of the checkpoint which validation chose."""
    return number(row.get("trained_steps")) or row["step"]


def _notes(arms: Mapping[str, Sequence[StoredRun]], results: Sequence[Result]) -> list[str]:
    notes = []
    for name, runs in arms.items():
        for run in runs:
            rows = run.results().values()
            if not rows:
                notes.append(f"{name}, seed {run.seed}, has no final test result and is left out.")
            elif (step := min(map(_trained_steps, rows))) < (run.config.get("steps") or 0):
                notes.append(f"{name}, seed {run.seed}, was last tested at step {step}, before its end.")
            if failed := sum(row.get("failed") or 0 for row in rows):
                notes.append(f"{name}, seed {run.seed}: {failed} test episodes failed and are left out.")
        tested = [row for run in runs for row in [*run.results().values()][:1]]
        if any(row["step"] < _trained_steps(row) for row in tested):
            steps = ", ".join(f"{row['step']} of {_trained_steps(row):g}" for row in tested)
            notes.append(f"{name} was tested at the step with the best validation: {steps}.")
    means = [(result.arm, result.means["success"]) for result in results if "success" in result.means]
    if single := dict.fromkeys(arm for arm, mean in means if mean.seeds == 1):
        notes.append(
            f"With one seed ({', '.join(single)}), intervals allow for other tasks but not other seeds."
        )
    if any(mean.seeds == 2 for _, mean in means):
        notes.append(
            "Two seeds say little about other seeds, so their intervals are wide. Run three or more."
        )
    for result in results:
        mean, gap = result.means.get("success"), result.differences.get("success")
        if mean and 0 in (mean.tasks, (gap or mean).tasks):
            notes.append(
                f"{result.arm}: no episodes of shared tasks were found, so only logged means are used."
            )
        elif mean and gap and (gap.seeds, gap.tasks) != (mean.seeds, mean.tasks):
            notes.append(
                f"{result.arm}: differences use only {gap.seeds} seeds and {gap.tasks} shared tasks."
            )
    return list(dict.fromkeys(notes))


def format_table(comparison: Comparison) -> str:
    """The comparison as plain text, in percent. Costs and rewards are for each episode."""
    blocks, decides = [], any("executor_calls" in result.means for result in comparison.results)
    columns = DECISION_COLUMNS if decides else COLUMNS | {"finish_rate": "Finish rate"}
    columns = columns | reward_columns(key for result in comparison.results for key in result.means)
    unit = "success in % and costs per episode," if decides else "shares in %"
    for temperature in dict.fromkeys(result.temperature for result in comparison.results):
        results = [result for result in comparison.results if result.temperature == temperature]
        rows = [["Arm", "Seeds", "Tasks", *columns.values()]]
        gaps = [[f"Minus {comparison.baseline}", *columns.values()]]
        for result in results:
            first = result.means.get("success")
            counts = [str(first.seeds), str(first.tasks or "-")] if first else ["-", "-"]
            rows.append([result.arm, *counts, *(_cell(result.means.get(key), key) for key in columns)])
            if result.differences:
                gaps.append([result.arm, *(_cell(result.differences.get(key), key) for key in columns)])
        blocks.append(f"Test tasks at temperature {temperature:g}, {unit} with 95% intervals\n{_align(rows)}")
        if len(gaps) > 1:
            blocks.append(_align(gaps))
    if any(arm.looping_episodes for arm in comparison.training):
        rows = [["In training", "Episodes", "Looping", "Of those, % with a negative advantage"]]
        for arm in comparison.training:
            share = "-" if (pushed := arm.looping_negative_advantage) is None else f"{100 * pushed:.1f}"
            rows.append([arm.arm, f"{arm.episodes:,}", f"{arm.looping_episodes:,}", share])
        blocks.append(_align(rows))
    return "\n\n".join(filter(None, [*blocks, "\n".join(comparison.notes)]))


def _cell(estimate: Estimate | None, key: str) -> str:
    if estimate is None:
        return "-"
    scale, digits = (1, 3) if key.startswith((*COSTS, "reward")) else (100, 1)
    style = f"{'+' if isinstance(estimate, Difference) else 'z'}.{digits}f"
    text = format(scale * estimate.mean, style).rjust(5)
    if estimate.interval:
        text += f" [{scale * estimate.interval[0]:{style}}, {scale * estimate.interval[1]:{style}}]"
    return f"{text} within noise" if isinstance(estimate, Difference) and estimate.within_noise else text


def _align(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
