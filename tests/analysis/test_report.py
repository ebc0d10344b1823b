"""Writing the report: its curves, its limits, and runs that are unfinished or damaged."""

import json
import math
import random
import re

import pytest

from agent_rl.analysis.report import page, viewer, write_report
from agent_rl.analysis.report.charts import MAX_POINTS, Axis, chart
from agent_rl.commands import main
from tests.analysis.made_up import append, episode, record, start_run, write_run


def report(folder):
    write_report([folder], folder / "report.html")
    return (folder / "report.html").read_text(encoding="utf-8")


def samples(html):
    return json.loads(re.search(r'id="samples">(.*?)</script>', html)[1])


def test_axes_cover_their_data_with_a_few_even_ticks():
    draw = random.Random(0)
    for _ in range(500):
        scale = 10 ** draw.uniform(-9, 9)
        low, high = sorted(scale * draw.choice([0, 1, -1, draw.gauss(0, 1)]) for _ in range(2))
        axis = Axis.covering(low, high)
        assert 2 <= len(axis.ticks) <= 8
        assert 0 <= axis.place(low, 0, 100) <= axis.place(high, 0, 100) <= 100


def test_a_band_spans_the_seeds_or_the_logged_interval():
    seeds = [[{"step": 1, "x": x, "x_interval": [0, 9]}, {"step": 2, "x": None}] for x in (1, 2, 6)]
    assert chart("", "x", {"a": seeds, "b": seeds[:1]}).curves == {"a": [[1, 3, 1, 6]], "b": [[1, 1, 0, 9]]}
    assert chart("", "absent", {"a": seeds}) is None


def test_a_step_that_ran_twice_counts_once_and_long_curves_are_averaged():
    rows = [{"step": 1, "x": 99}] + [{"step": step, "x": 2 * step} for step in range(1, 10 * MAX_POINTS + 1)]
    points = chart("", "x", {"a": [rows]}).curves["a"]
    assert len(points) == MAX_POINTS and points[0] == [5.5, 11, 11, 11]


def test_a_lone_run_is_compared_with_where_its_method_started(tmp_path):
    start_run(tmp_path)
    for stage, solved in (("base", 0), ("warm_start", 1), ("grpo", 4)):
        record(tmp_path, [episode(f"t{i}", i < solved) for i in range(5)], stage)
    html = report(tmp_path)
    assert "minus the model after the warm start" in html and "<b>+60.0</b>" in html


def test_a_run_that_has_only_begun(tmp_path):
    html = report(start_run(tmp_path))
    assert "has no final test result" in html and "No training steps" in html and "No episodes" in html


def test_a_diverged_run_that_was_killed_while_writing(tmp_path):
    write_run(tmp_path)
    append(tmp_path / "metrics.jsonl", {"stage": "grpo", "step": 5, "loss": math.nan, "grad_norm": math.inf})
    broken = episode("a \ud83d", False, graded=True)
    broken.reward = broken.turns[0].teacher_gaps[0] = math.nan
    record(tmp_path, [broken], split="train", step=5)
    for name in ("metrics.jsonl", "episodes/grpo-test-000004.jsonl"):
        with (tmp_path / name).open("a") as file:
            file.write('{"stage": "gr')
    html = report(tmp_path)
    assert "metrics.jsonl:6: not valid JSON" in html and "grpo-test-000004.jsonl:25: not valid JSON" in html
    assert not re.search(r"\b(nan|inf|infinity)\b", html, re.IGNORECASE)


def test_a_sample_keeps_rare_episodes_and_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(viewer, "MAX_BYTES", 50_000)
    episodes = [episode(f"t{i}", i < 99, looped=i == 99) for i in range(100)]
    for made in episodes:
        made.messages[0]["content"] = "long " * 10_000
    record(start_run(tmp_path), episodes)
    [sample] = samples(report(tmp_path))
    assert sample["read"] == 100 and len(json.dumps(sample, separators=(",", ":"))) < 50_200
    assert ["call loop"] in [shown["loops"] for shown in sample["episodes"]]
    assert "[46024 characters cut]" in sample["episodes"][0]["messages"][0]["pieces"][0]


def test_the_command_writes_into_the_folder_or_where_told(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for method in ("grpo", "opd"):
        write_run(tmp_path / method, method, tasks=2)
    assert main(["report", "grpo"]) == 0 and (tmp_path / "grpo/report.html").exists()
    assert main(["report", "grpo", "opd", "--baseline=opd", "--out=new/both.html"]) == 0
    assert "Each arm minus opd" in (tmp_path / "new/both.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name one or more"),
        (["absent"], "There is no folder"),
        (["a", "--out=a/config.json"], "must end in .html"),
        (["a", "--out=a/config.json/report.html"], "Cannot write"),
        (["a", "b"], "a report holds 1"),
    ],
)
def test_the_command_explains_bad_input(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "MAX_ARMS", 1)
    start_run(tmp_path / "a"), start_run(tmp_path / "b", "opd")
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
