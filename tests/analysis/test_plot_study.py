"""The figure of a study that docs/results.md shows."""

import sys
from xml.etree import ElementTree

import pytest

from tests.analysis.made_up import append, write_run

pytest.importorskip("matplotlib", reason="install the integration extra")
from benchmarks import plot_study


@pytest.mark.parametrize("count", range(1, 25))
def test_each_arm_is_in_one_row_beside_the_baseline(count):
    rows = plot_study.rows_of(list(range(count)))
    assert all(row[0] == 0 and len(row) <= len(plot_study.COLOURS) for row in rows)
    assert [name for row in rows for name in row[1:]] == list(range(1, count))


@pytest.mark.slow
def test_the_figure_follows_the_studys_order_and_repeats_itself(tmp_path, monkeypatch):
    for arm in ("grpo", "skill_sd"):
        write_run(tmp_path / arm / "seed_0", arm)
    append(tmp_path / "comparison.json", {"results": [{"arm": "skill_sd"}, {"arm": "grpo"}]})
    for name in ("first.svg", "second.svg"):
        flags = [str(tmp_path), str(tmp_path / name), "--measures", "success", "loop_rate"]
        monkeypatch.setattr(sys, "argv", ["plot_study", *flags])
        plot_study.main()
    assert (tmp_path / "first.svg").read_bytes() == (tmp_path / "second.svg").read_bytes()
    texts = [element.text for element in ElementTree.parse(tmp_path / "first.svg").iterfind(".//{*}text")]
    assert texts.index("skill_sd") < texts.index("grpo")
    assert {"Test success (%), T = 0.7", "Loops (%), T = 0"} <= set(texts)


def test_a_study_without_a_validation_curve_has_no_empty_panel(tmp_path):
    write_run(tmp_path / "grpo/seed_0")
    arms = plot_study.ordered_arms(tmp_path)
    tests = ["Test success (%), T = 0.7", "Test success (%), T = 0"]

    def titles():
        return [
            axes.get_title("left") or axes.get_title() for axes in plot_study.plot(arms, ["success"]).axes
        ]

    assert titles() == ["Validation success (%)", *tests]
    (run,) = arms["grpo"]
    once = [row for row in run.evals if row["split"] == "validation"][:1]
    tested = [row for row in run.evals if row["split"] == "test"]
    for run.evals in (once + tested, tested):
        assert titles() == tests
