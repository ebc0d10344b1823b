"""Grouping runs into arms, and comparing them."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from scipy import stats

from agent_rl.analysis.comparison import compare, format_table
from agent_rl.analysis.intervals import crossed_mean
from agent_rl.data.runs import load_arms
from agent_rl.episode import End
from agent_rl.errors import UsageError
from tests.analysis.made_up import append, episode, record, start_run


def finish(study, arm, outcomes, seed=0, **place):
    """A run that solved task i if character i of `outcomes` is 1. An x is a broken environment."""
    folder = study / arm / f"seed_{seed}"
    if not folder.exists():
        start_run(folder, seed=seed)
    episodes = [episode(f"t{i}", won == "1", looped=won == "L") for i, won in enumerate(outcomes)]
    for made, won in zip(episodes, outcomes, strict=True):
        made.end = End.ENV_ERROR if won == "x" else made.end
    record(folder, episodes[:: -1 if arm == "b" else 1], **place)  # Pairing must not rely on the order.
    return folder


def test_one_seed_gives_the_paired_t_interval(tmp_path):
    finish(tmp_path, "a", "LLLL0L11")
    finish(tmp_path, "b", "1L1111L1")
    turns = [[7, 7, 7, 7, 2, 7, 2, 2], [2, 7, 2, 2, 2, 2, 7, 2]]
    comparison = compare(load_arms([tmp_path]))
    gap = comparison.results[1].differences["turns"]
    assert gap.mean == -15 / 8 and gap.within_noise
    assert gap.interval == pytest.approx(tuple(stats.ttest_rel(turns[1], turns[0]).confidence_interval()))
    assert "not other seeds" in comparison.notes[0]
    assert json.loads(json.dumps(dataclasses.asdict(comparison)))["baseline"] == "a"


def test_pairing_shows_a_gain_that_the_separate_intervals_hide(tmp_path):
    finish(tmp_path, "a", "1" * 25 + "0" * 35)
    finish(tmp_path, "b", "1" * 35 + "0" * 25)
    comparison = compare(load_arms([tmp_path]))
    a, b = comparison.results
    assert a.means["success"].interval[1] > b.means["success"].interval[0]
    assert not b.differences["success"].within_noise
    *_, row = (line for line in format_table(comparison).splitlines() if line.startswith("b "))
    assert row.split()[1] == "+16.7" and row.count("within noise") == 2  # The finish and loop rates.
    reverse = compare(load_arms([tmp_path]), "b").results[1].differences["success"]
    assert reverse.interval[::-1] == pytest.approx([-end for end in b.differences["success"].interval])


def test_a_small_steady_gain_in_partial_credit_is_not_noise(tmp_path):
    draw = np.random.default_rng(0)
    before = draw.uniform(0.2, 0.8, 30)
    after = before + draw.normal(0.02, 0.01, 30)
    for arm, completions in (("a", before), ("b", after)):
        episodes = [
            dataclasses.replace(episode(f"t{i}", False), completion=c) for i, c in enumerate(completions)
        ]
        record(start_run(tmp_path / arm / "seed_0"), episodes)
    gap = compare(load_arms([tmp_path])).results[1].differences["completion"]
    assert gap.interval == pytest.approx(tuple(stats.ttest_rel(after, before).confidence_interval()))
    assert not gap.within_noise


def test_one_lucky_seed_is_within_noise(tmp_path):
    for seed, solved in enumerate([40, 20, 20]):
        finish(tmp_path, "a", "1" * 20 + "0" * 20, seed)
        finish(tmp_path, "b", "1" * solved + "0" * (40 - solved), seed)
    gap = compare(load_arms([tmp_path])).results[1].differences["success"]
    assert (gap.mean, gap.seeds, gap.tasks, gap.within_noise) == (pytest.approx(1 / 6), 3, 40, True)


@pytest.mark.parametrize(
    ("seeds", "tasks", "seed_spread"), [(1, 16, 0), (1, 64, 0), (3, 32, 0.5), (2, 32, 1)]
)
def test_equal_arms_are_seldom_called_different(seeds, tasks, seed_spread):
    draw, alarms = np.random.default_rng(0), 0
    for _ in range(600):
        noise = draw.normal(0, seed_spread, (2, seeds, 1)) + draw.normal(size=(2, seeds, tasks))
        a, b = (draw.normal(size=tasks) + noise > 0).astype(float)
        low, high = crossed_mean(b - a, (-1, 1))[1]
        alarms += not low <= 0 <= high
    assert alarms / 600 <= 0.07


def test_the_result_is_the_last_stages_last_test_at_each_temperature(tmp_path):
    finish(tmp_path, "a", "0000", stage="base", step=0)
    finish(tmp_path, "a", "1000", step=2)
    finish(tmp_path, "a", "1100", temperature=0.7)
    finish(tmp_path, "a", "1110")
    finish(tmp_path, "a", "1111", split="validation")
    results = compare(load_arms([tmp_path])).results
    assert [(r.temperature, r.means["success"].mean) for r in results] == [(0.7, 0.5), (0, 0.75)]


def test_loops_in_training_are_pooled_over_steps_and_seeds(tmp_path):
    def step(episodes, looping, pushed_down):
        shares = {"loop_rate": looping / episodes, "looping_negative_advantage": pushed_down}
        return {"stage": "grpo", "step": 1, "episodes": episodes, **shares}

    supervised = {"stage": "warm_start", "step": 1, "episodes": 16}
    append(finish(tmp_path, "a", "1L") / "metrics.jsonl", supervised, step(30, 9, 1 / 3), step(30, 0, None))
    append(finish(tmp_path, "a", "1L", seed=1) / "metrics.jsonl", step(29, 1, 1.0))
    append(start_run(tmp_path / "a/seed_2", seed=2) / "metrics.jsonl", step(30, 30, 0.0))  # Unfinished.
    append(finish(tmp_path, "distilled", "1L") / "metrics.jsonl", step(10, 2, None))
    append(finish(tmp_path, "sft", "LL") / "metrics.jsonl", supervised)
    comparison = compare(load_arms([tmp_path]))
    assert list(map(dataclasses.astuple, comparison.training)) == [
        ("a", 89, 10, 0.4),
        ("distilled", 10, 2, None),
    ]
    lines = [line.split() for line in format_table(comparison).splitlines()]
    assert ["a", "89", "10", "40.0"] in lines and ["distilled", "10", "2", "-"] in lines
    assert "Finish" in lines[1] and comparison.results[0].means["finish_rate"].mean == 0.5


def test_what_is_left_out_is_said(tmp_path):
    finish(tmp_path, "a", "110x")
    finish(tmp_path, "b", "1111")
    start_run(tmp_path / "b/seed_1", seed=1)
    comparison = compare(load_arms([tmp_path]))
    assert comparison.results[1].differences["success"].mean == pytest.approx(1 / 3)
    for words in ("1 test episodes failed", "b, seed 1, has no final test result", "3 shared tasks"):
        assert words in format_table(comparison)


def test_the_best_checkpoint_is_told_from_an_unfinished_run(tmp_path):
    evals = finish(tmp_path, "a", "10", step=2) / "evals.jsonl"
    assert "last tested at step 2, before its end" in compare(load_arms([tmp_path])).notes[0]
    append(evals, json.loads(evals.read_text()) | {"trained_steps": 4})
    assert compare(load_arms([tmp_path])).notes[0].endswith("the best validation: 2 of 4.")


def test_without_episodes_the_logged_means_are_used(tmp_path):
    shutil.rmtree(finish(tmp_path, "a", "1000") / "episodes")
    finish(tmp_path, "b", "1110")
    comparison = compare(load_arms([tmp_path]))
    a, b = comparison.results
    assert (a.means["success"].mean, a.means["success"].tasks) == (0.25, 0)
    assert b.differences["success"].mean == 0.5 and b.differences["success"].within_noise
    assert "only logged means" in format_table(comparison)


def test_runs_that_differ_only_in_their_seed_form_an_arm(tmp_path):
    for name, method, seed in [("x", "grpo", 1), ("y", "grpo", 0), ("z", "opd", 0), ("zz", "grpo", 0)]:
        start_run(tmp_path / name, method, seed)
    append(tmp_path / "exported/config.json", {"model_type": "llama"})
    arms = load_arms([tmp_path, tmp_path / "x"])
    folders = {name: [run.folder.name for run in runs] for name, runs in arms.items()}
    assert folders == {"grpo": ["y", "x"], "z": ["z"], "zz": ["zz"]}  # A rerun is no further seed.


def test_arms_of_two_studies_keep_apart(tmp_path):
    for study in ("old", "new"):
        start_run(tmp_path / study / "grpo/seed_0")
    assert list(load_arms([tmp_path / "old", tmp_path / "new"])) == ["old/grpo", "new/grpo"]


def test_bad_input_is_explained(tmp_path):
    with pytest.raises(UsageError, match="There is no folder"):
        load_arms([tmp_path / "absent"])
    with pytest.raises(UsageError, match="holds no runs"):
        load_arms([tmp_path])
    finish(tmp_path, "grpo", "10")
    with pytest.raises(UsageError, match="Did you mean 'grpo'"):
        compare(load_arms([tmp_path]), "gpro")
    append(tmp_path / "future/config.json", {"format_version": 3, "config": {}})
    with pytest.raises(UsageError, match="Upgrade"):
        load_arms([tmp_path])
