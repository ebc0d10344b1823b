"""Draws a study's validation curves and test results: python benchmarks/plot_study.py STUDY_DIR OUT.svg

It needs matplotlib, and reads only the runs' configs, logs and test episodes. OUT may also be a .png.
"""

import argparse
import json
import math
import pathlib
import sys

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from agent_rl import UsageError
from agent_rl.analysis.comparison import compare
from agent_rl.analysis.report.charts import chart
from agent_rl.analysis.report.figures import validation_rows
from agent_rl.data.runs import load_arms

COLOURS = ("#333333", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
"""The baseline's, and those of the arms that share a row with it."""
MEASURES = {
    "success": "Test success (%)",
    "completion": "Completion (%)",
    "loop_rate": "Loops (%)",
    "executor_calls": "Executor calls",
}
STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "agent_rl",
}


def ordered_arms(folder):
    """The baseline first, and then as in the study's file, once `compare` has written its figures."""
    arms, figures = load_arms([folder]), folder / "comparison.json"
    order = (
        [result["arm"] for result in json.loads(figures.read_text())["results"]] if figures.exists() else []
    )
    return {name: arms[name] for name in [*order, *arms] if name in arms}


def rows_of(names):
    """Many curves in one panel cannot be told apart, so the arms go in even rows, each with the baseline."""
    baseline, *others = names
    size = math.ceil(len(others) / math.ceil(len(others) / (len(COLOURS) - 1))) if others else 1
    return [[baseline, *others[start : start + size]] for start in range(0, len(others) or 1, size)]


def draw_curves(axes, arms, names):
    rows = {name: [validation_rows(run, coldest_validation(run)) for run in arms[name]] for name in names}
    curves = found.curves if (found := chart("", "success", rows, percent=True)) else {}
    for name, colour in zip(names, COLOURS, strict=False):
        if name in curves:
            steps, means, *_ = zip(*curves[name], strict=True)
            axes.plot(
                steps, means, color=colour, linewidth=1.4, marker="o" * (len(steps) <= 12), markersize=3
            )
            if len(steps) == 1:  # An arm without steps of its own, such as a warm start alone.
                axes.axhline(means[0], color=colour, linewidth=1, linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(axis="y")


def coldest_validation(run):
    return min((row["temperature"] for row in run.evals if row.get("split") == "validation"), default=0)


def draw_tests(axes, arms, names, means, temperature, key):
    scale = 100 if "%" in MEASURES[key] else 1
    for y, (name, colour) in enumerate(zip(names, COLOURS, strict=False)):
        if not (estimate := means.get((name, temperature), {}).get(key)):
            continue
        if estimate.interval:
            axes.plot([scale * end for end in estimate.interval], [y, y], color=colour, linewidth=1.4)
        axes.plot(scale * estimate.mean, y, "D", color=colour, markersize=4.5)
        seeds = (run.results().get(temperature, {}).get(key) for run in arms[name])
        values = [scale * value for value in seeds if value is not None]
        axes.plot(values, [y + 0.3] * len(values), "o", color=colour, markersize=3, alpha=0.55, mew=0)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.grid(axis="x")


def plot(arms, measures):
    means = {(result.arm, result.temperature): result.means for result in compare(arms, [*arms][0]).results}
    if not means:
        raise UsageError("No run has a final test result yet. Let agent-rl compare finish a seed.")
    temperatures = sorted({temperature for _, temperature in means}, reverse=True)
    panels = [(f"{MEASURES[key]}, T = {t:g}", t, key) for key in measures for t in temperatures]
    rows = rows_of(list(arms))
    figure = Figure(
        (max(9, 2.2 * len(panels) + 2), 0.7 + 1.75 * len(rows)), facecolor="white", layout="constrained"
    )
    validated = any(
        len(validation_rows(run, coldest_validation(run))) > 1 for runs in arms.values() for run in runs
    )
    widths = [1.4] * validated + [1] * len(panels)
    grid = figure.subplots(len(rows), len(widths), sharex="col", squeeze=False, width_ratios=widths)
    test_grid = grid[:, -len(panels) :]
    if validated:
        for names, curves in zip(rows, grid[:, 0], strict=True):
            curves.sharey(grid[0, 0])
            draw_curves(curves, arms, names)
        grid[0, 0].set_title("Validation success (%)")
        grid[-1, 0].set_xlabel("Step of the method")
    for names, tests in zip(rows, test_grid, strict=True):
        for axes, (_, temperature, key) in zip(tests, panels, strict=True):
            draw_tests(axes, arms, names, means, temperature, key)
            axes.set_ylim(len(rows[0]) - 0.4, -0.5)
        tests[0].set_yticks(range(len(names)), names)
        tests[0].tick_params(axis="y", length=0)
        for label, colour in zip(tests[0].get_yticklabels(), COLOURS, strict=False):
            label.set(color=colour, fontweight="bold")
    for alike in test_grid[0].reshape(len(measures), -1):
        lows, highs = zip(*(axes.get_xlim() for axes in alike), strict=True)
        for axes in alike:
            axes.set_xlim(min(lows), max(highs))
    for axes, (title, *_) in zip(test_grid[0], panels, strict=True):
        axes.set_title(title)
    marks = "Curves and diamonds" if validated else "Diamonds"
    key = f"{marks} are means over seeds, bars are 95% intervals, and dots are single seeds."
    figure.supxlabel(key, fontsize=8, color="#555555")
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for axes in grid.flat:  # The layout's last bits vary, and an SVG's ids are hashes of them.
        axes.set_position([round(bound, 4) for bound in axes.get_position().bounds])
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=pathlib.Path, help="the workdir of agent-rl compare")
    parser.add_argument("out", type=pathlib.Path, help="an .svg or .png file")
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=["success"], help="of the test")
    arguments = parser.parse_args()
    if arguments.out.suffix.lower() not in (".svg", ".png"):
        parser.error(f"the figure's name must end in .svg or .png, unlike {arguments.out}")
    try:
        with matplotlib.rc_context(STYLE):
            figure = plot(ordered_arms(arguments.study), arguments.measures)
            arguments.out.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(arguments.out, dpi=130, metadata={"Date": None, "Creator": None})
    except (UsageError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
