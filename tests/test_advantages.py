import statistics

import numpy as np
import pytest

from agent_rl import advantages

ALL = [advantages.group_relative, advantages.centered, advantages.leave_one_out]


@pytest.mark.parametrize("seed", range(5))
def test_each_formula_against_plain_sums(seed):
    rewards = np.random.default_rng(seed).normal(size=(3, 2 + seed))
    for index, reward in np.ndenumerate(rewards):
        group = rewards[index[0]].tolist()
        gap, others = reward - statistics.mean(group), (sum(group) - reward) / (len(group) - 1)
        expected = [gap / (statistics.pstdev(group) + 1e-6), gap, reward - others]
        assert [function(rewards)[index] for function in ALL] == pytest.approx(expected)


@pytest.mark.parametrize("function", ALL)
def test_equal_rewards_and_groups_of_one_give_exact_zeros(function):
    assert not function(np.full((2, 8), 0.35, np.float32)).any()
    assert not function([[0.1] * 3]).any()
    assert function([[0.7]]).tolist() == [[0.0]]


@pytest.mark.parametrize("function", ALL)
def test_an_episode_without_outcome_stays_out_of_the_baseline(function):
    first, second = function([[1.0, np.nan, 0.0, 0.5], [np.nan] * 4])
    assert first[[0, 2, 3]] == pytest.approx(function([[1.0, 0.0, 0.5]])[0])
    assert first[1] == 0 and not second.any()


def test_step_advantages_compare_returns_from_the_same_state():
    first, second = advantages.step_relative([[0, 1], [0, 0, 1]], [["a", "b"], ["a", "c", "b"]], 0.5)
    assert first.tolist() == [0.125, 0] and second.tolist() == [-0.125, 0, 0]
    assert not np.concatenate(advantages.step_relative([[1], [0]], [[None], [None]])).any()


def test_rewards_that_differ_only_by_rounding_get_no_advantage():
    rounded = [1000.0, 1000.0, float(np.nextafter(np.float32(1000), np.float32(2000))), np.nan]
    for function in (advantages.group_relative, advantages.centered, advantages.leave_one_out):
        values = function([rounded, [-x for x in rounded], [1000, 1000, 1000.01, np.nan], [0, 0, 1e-9, 0]])
        assert not values[:2].any() and (values[2:, 2] > 0).all()
