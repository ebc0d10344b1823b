import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from agent_rl import Decision, Episode, Task, losses
from agent_rl.config import DecisionConfig
from agent_rl.methods.decisions import chooser_policy
from agent_rl.methods.decisions.calibration import Calibration, fit_temperature, fit_threshold, measures
from agent_rl.methods.decisions.knockout import knockout
from agent_rl.methods.decisions.teachers import mixed_target


@pytest.mark.parametrize(
    ("teacher", "target"),
    [([0.6, 0.3, 0.1], [0.72, 0.21, 0.07]), ([0.3, 0.6, 0.1], [1, 0, 0]), (None, [1, 0, 0])],
)
def test_the_teacher_is_mixed_in_only_if_it_ranks_gold_first(teacher, target):
    decision = Decision("", "", ["a", "b", "c"], "a", teacher=teacher)
    np.testing.assert_allclose(mixed_target(decision, 0.3), target)


def test_the_losses_are_their_sums_and_ignore_absent_options():
    def both(logits):
        logp = jax.nn.log_softmax(logits, where=jnp.array([True, True, False]))
        reference = jnp.log(jnp.array([0.5, 0.5, 0]))
        return jnp.stack(
            [losses.option_loss(logp, jnp.array([0.9, 0.1, 0])), losses.option_kl(logp, reference)]
        )

    logits = jnp.log(jnp.array([0.8, 0.2, 5.0]))
    by_hand = [-0.9 * np.log(0.8) - 0.1 * np.log(0.2) + 0.5 * 0.02, 0.8 * np.log(1.6) + 0.2 * np.log(0.4)]
    np.testing.assert_allclose(both(logits), by_hand, rtol=1e-5)
    slopes = [-0.1 - 0.2 * 0.16, 0.16 * np.log(4)]
    np.testing.assert_allclose(jax.jacrev(both)(logits), [[s, -s, 0] for s in slopes], atol=1e-6)


@pytest.mark.parametrize(
    ("success", "calls", "errors", "reward"),
    [(True, 0, 0, 1.0), (True, 4, 0, 0.8), (True, 30, 0, 0.5), (False, 4, 0, 0.0), (False, 1, 2, -0.2)],
)
def test_the_reward_charges_for_calls_and_irreversible_errors(success, calls, errors, reward):
    episode = Episode(
        Task("t"), success=success, metrics={"executor_calls": calls, "irreversible_errors": errors}
    )
    assert chooser_policy.reward(episode, DecisionConfig()) == pytest.approx(reward)


@pytest.mark.parametrize("seed", range(5))
def test_a_knockout_gives_what_one_prompt_would(seed):
    random = np.random.default_rng(seed)
    size, worth = int(random.integers(2, 53)), 3 * random.normal(size=3000)
    decisions = [Decision("", "", list(map(str, range(n)))) for n in (1, size, size + 1, 3000)]

    def score(heats):
        assert max(len(heat.options) for heat in heats) <= size
        return [special.log_softmax(worth[list(map(int, heat.options))]) for heat in heats]

    for logits in knockout(score, decisions, size):
        np.testing.assert_allclose(special.softmax(logits), special.softmax(worth[: len(logits)]))


def test_a_knockout_with_a_heat_too_long_has_no_result():
    def score(heats):
        return [None if "long" in heat.options else np.zeros(len(heat.options)) for heat in heats]

    lost, kept = knockout(score, [Decision("", "", [*"abc", last]) for last in ("long", "d")], 2)
    assert lost is None and kept.tolist() == [0] * 4


def test_the_temperature_that_drew_the_answers_is_found():
    random = np.random.default_rng(0)
    logits = [5 * random.normal(size=random.integers(2, 7)) for _ in range(3000)]
    golds = [int(np.argmax(values / 2.5 + random.gumbel(size=len(values)))) for values in logits]
    assert fit_temperature(logits, golds) == pytest.approx(2.5, rel=0.08)


def test_a_model_that_is_always_right_keeps_some_doubt():
    logits = [np.array([3.0, 0.0])] * 98
    probabilities = Calibration(fit_temperature(logits, [0] * 98)).probabilities(logits[0])
    assert probabilities[0] == pytest.approx(0.995, abs=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_the_gate_is_the_lowest_confidence_that_is_accurate_enough(seed):
    random = np.random.default_rng(seed)
    confidences, needed = random.integers(1, 11, 30) / 10, random.uniform(0.4, 1.0)
    right = random.random(30) < confidences * 0.9
    enough = [level for level in confidences if right[confidences >= level].mean() >= needed]
    assert fit_threshold(confidences, right, needed) == min(enough, default=None)


def test_without_a_threshold_the_gate_always_defers():
    assert fit_threshold([0.9, 1.0], [True, False], 0.9) is None
    assert Calibration(threshold=None).defers(np.array([1.0, 0.0]))
    assert [Calibration(threshold=t).defers(np.array([0.75, 0.25])) for t in (0.75, 0.76)] == [False, True]


def test_the_measures_by_hand():
    found = measures([np.array(p) for p in ([1.0, 0], [0.9, 0.1], [0.2, 0.6, 0.2])], [0, 1, 1], bins=4)
    assert found["accuracy"] == pytest.approx(2 / 3)
    assert found["brier"] == pytest.approx((0 + 2 * 0.81 + 0.04 + 0.16 + 0.04) / 3)
    assert found["calibration_error"] == pytest.approx((0.4 + 2 * 0.45) / 3)
    assert [(b["bin"], b["count"], b["accuracy"]) for b in found["reliability"]] == [(2, 1, 1.0), (3, 2, 0.5)]
