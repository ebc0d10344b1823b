"""Means and intervals, against scipy, sums done by hand and simulated coverage."""

import itertools
import json
import math

import numpy as np
import pytest
from scipy import stats

from agent_rl.analysis.intervals import clustered_mean, crossed_mean
from agent_rl.analysis.statistics import pass_at_k, summarize
from agent_rl.episode import End
from tests.analysis.made_up import episode


def wilson(successes, trials):
    return pytest.approx(list(stats.binomtest(successes, trials).proportion_ci(method="wilson")), abs=1e-6)


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (0, 20), (3, 10), (37, 57), (64, 64)])
def test_one_sample_a_task_gives_the_wilson_interval(successes, trials):
    mean, interval = clustered_mean([[float(i < successes)] for i in range(trials)], (0, 1))
    assert mean == successes / trials
    assert interval == wilson(successes, trials)


@pytest.mark.parametrize("shape", [(2, 1), (9, 1), (12, 4)])
def test_unbounded_values_give_students_interval_over_the_tasks_means(shape):
    values = np.random.default_rng(0).normal(size=shape)
    expected = stats.ttest_1samp(values.mean(axis=1), 0).confidence_interval()
    assert clustered_mean(values.tolist())[1] == pytest.approx(tuple(expected))


def test_unequal_clusters_by_hand():
    # The mean is 3. The clusters' residuals sum to -3, 0 and 3, so the variance is 3/2 × 18 / 6².
    half = 4.302653 * math.sqrt(0.75)
    assert clustered_mean([[1, 2], [3], [3, 4, 5]]) == (3, pytest.approx((3 - half, 3 + half)))
    assert clustered_mean([[1, 2]]) == (1.5, None)


def test_copies_of_a_sample_do_not_narrow_the_interval():
    assert clustered_mean([[float(i < 3)] * 8 for i in range(10)], (0, 1))[1] == wilson(3, 10)


def test_bounded_intervals_hold_their_mean_stay_in_bounds_and_mirror():
    draw = np.random.default_rng(0)
    for _ in range(200):
        clusters = [draw.choice([0, 0.3, 1], draw.integers(1, 5)) for _ in range(draw.integers(1, 9))]
        mean, (low, high) = clustered_mean([values.tolist() for values in clusters], (0, 1))
        assert 0 <= low <= mean <= high <= 1 and low < high
        mirrored = clustered_mean([(1 - values).tolist() for values in clusters], (0, 1))[1]
        assert mirrored == pytest.approx((1 - high, 1 - low))


def test_seeds_and_tasks_by_hand():
    # Seed means 2 and 6 have variance 8; task means 2, 4 and 6 have 4; the residual mean square is 2.
    half = math.sqrt(12.706205**2 * 8 / 2 + 4.302653**2 * (4 / 3 - 2 / 6))
    assert crossed_mean(np.array([[1.0, 2, 3], [3, 6, 9]])) == (4, pytest.approx((4 - half, 4 + half)))


@pytest.mark.parametrize(("tasks", "samples", "rate"), [(16, 8, 0.5), (64, 4, 0.05), (32, 1, 0.9)])
def test_intervals_over_tasks_cover_the_true_rate(tasks, samples, rate):
    draw, covered = np.random.default_rng(0), 0
    for _ in range(600):
        outcomes = draw.random((tasks, samples)) < draw.beta(rate, 1 - rate, (tasks, 1))
        low, high = clustered_mean(outcomes.tolist(), (0, 1))[1]
        covered += low <= rate <= high
    assert 0.93 <= covered / 600 < 1


@pytest.mark.parametrize(("seeds", "seed_spread"), [(2, 1.0), (3, 0.0), (3, 0.5), (5, 1.0)])
def test_intervals_over_seeds_and_tasks_cover_the_true_rate(seeds, seed_spread):
    draw, covered = np.random.default_rng(0), 0
    for _ in range(600):
        skill = draw.normal(0, seed_spread, (seeds, 1)) + draw.normal(size=32) + draw.normal(size=(seeds, 32))
        low, high = crossed_mean((skill > 0).astype(float), (0, 1))[1]
        covered += low <= 0.5 <= high
    assert covered / 600 >= 0.93


def test_pass_at_k_is_the_share_of_subsets_with_a_success():
    for successes, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations([i < successes for i in range(6)], k))
        assert pass_at_k(6, successes, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_a_summary_by_hand():
    episodes = [
        episode("a", True),
        episode("a", False, looped=True),
        episode("b", False),
        episode("b", False),
    ]
    episodes[0].metrics, episodes[2].metrics = {"pages": 2, "odd": math.nan}, {"pages": 6}
    broken = episode("c", True)
    broken.end = End.ENV_TIMEOUT
    summary = summarize([*episodes, broken])
    assert {key: value for key, value in summary.items() if not key.endswith("_interval")} == {
        "episodes": 4, "failed": 1, "tasks": 2, "longest_run": 6,
        "success": 0.25, "completion": 0.625, "reward": 0.625, "finish_rate": 0.75, "turns": 3.25,
        "truncated_replies": 0,
        "loop_rate": 0.25, "cycle_rate": 0, "text_loop_rate": 0,
        "pass_at_1": 0.25, "pass_at_2": 0.5, "env/pages": 4,
    }  # fmt: skip
    assert summary["pass_at_2_interval"] == wilson(1, 2)
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary


def test_no_episodes_give_no_estimates():
    summary = summarize([])
    assert (summary["episodes"], summary["success"], summary["success_interval"]) == (0, None, None)
