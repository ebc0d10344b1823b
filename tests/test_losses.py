import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agent_rl import losses


def slope(term, logp, *others):
    return jax.grad(lambda p: term(p, *map(jnp.float32, others)).sum())(jnp.float32(logp))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("ratio", "advantage", "value", "gradient"),
    [
        (1.0, 2.0, -2.0, -2.0),
        (1.2, 2.0, -2.4, -2.4),
        (1.5, 2.0, -2.56, 0.0),
        (0.5, 2.0, -1.0, -1.0),
        (0.5, -2.0, 1.6, 0.0),
        (1.5, -2.0, 3.0, 3.0),
    ],
)
def test_the_clipped_term_by_hand(wrap, ratio, advantage, value, gradient):
    term, logp = wrap(losses.clipped_policy_gradient), math.log(ratio) - 1
    assert term(logp, -1.0, advantage) == pytest.approx(value, rel=1e-5)
    assert slope(term, logp, -1.0, advantage) == pytest.approx(gradient, rel=1e-5)


@pytest.mark.parametrize("shift", [0.0, 1e-4, 0.1, -0.1])
@pytest.mark.parametrize("advantage", [1.5, -1.5])
def test_gspo_sums_to_the_episodes_term_times_its_length(shift, advantage):
    old = jnp.array([-1.0, -2.0, -0.5])
    logp = old + shift + jnp.array([0.3, -0.2, -0.1])

    def paper(logp):
        ratio = jnp.exp(jnp.mean(logp - old))
        return -3 * jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - 3e-4, 1 + 4e-4) * advantage)

    ours = jax.value_and_grad(lambda p: losses.gspo(p, jnp.full(3, shift), advantage).sum())(logp)
    for mine, theirs in zip(ours, jax.value_and_grad(paper)(logp), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-5)


def test_cispo_caps_the_weight_and_keeps_the_gradient():
    assert slope(losses.cispo, -1.0, -3.0, 2.0) == pytest.approx(-1.28 * 2)
    assert slope(losses.cispo, -3.0, -1.0, 2.0) == pytest.approx(-math.exp(-2) * 2)
    assert losses.cispo(-1.0, -3.0, 2.0) == pytest.approx(1.28 * 2)


def test_the_truncated_weight_is_capped_and_has_no_gradient():
    weights = losses.truncated_importance_weight(jnp.log(jnp.array([0.3, 0.9])), math.log(0.2))
    np.testing.assert_allclose(weights, [1.5, 2.0], rtol=1e-6)
    assert slope(losses.truncated_importance_weight, -1.0, -1.1) == 0


def test_gated_distillation_by_hand():
    gate = 1 / (1 + math.exp(-5 * 0.4))
    assert losses.gated_distillation(-1.0, -0.6) == pytest.approx(gate * 0.4, rel=1e-5)
    assert slope(losses.gated_distillation, -1.0, -0.6) == pytest.approx(-gate, rel=1e-5)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("on_policy", [True, False])
def test_reverse_kl_has_the_exact_kls_expected_value_and_gradient(seed, on_policy):
    logits, old, teacher = jnp.float32(2 * np.random.default_rng(seed).normal(size=(3, 6)))
    old, teacher = jax.nn.log_softmax(logits if on_policy else old), jax.nn.log_softmax(teacher)

    def expectation(logits):
        return jnp.sum(jnp.exp(old) * losses.reverse_kl(jax.nn.log_softmax(logits), old, teacher))

    def exact(logits):
        return jnp.sum(jax.nn.softmax(logits) * (jax.nn.log_softmax(logits) - teacher))

    assert expectation(logits) == pytest.approx(float(exact(logits)), abs=1e-5)
    np.testing.assert_allclose(jax.grad(expectation)(logits), jax.grad(exact)(logits), atol=1e-5)


@pytest.mark.parametrize(("logp", "teacher"), [(-100.0, 0.0), (0.0, -100.0)])
def test_reverse_kl_is_finite_and_points_the_right_way_at_huge_gaps(logp, teacher):
    assert 0 < losses.reverse_kl(logp, logp, teacher) < math.inf
    assert slope(losses.reverse_kl, logp, logp, teacher) == pytest.approx(logp - teacher)


@pytest.mark.parametrize("seed", range(3))
def test_corrections_for_old_weights_have_the_gradients_of_their_exact_sums(seed):
    logits, old, reward = jnp.float32(2 * np.random.default_rng(seed).normal(size=(3, 6)))
    old = jax.nn.log_softmax(old.at[logits.argmin()].set(old.max() + 2))  # So that both corrections act.
    now, then = np.float64(jax.nn.softmax(logits)), np.exp(np.float64(old))
    scores = np.eye(6) - now  # Row a is the gradient of log π(a).

    def sampled(objective, *clips):
        def expectation(logits):
            tokens = losses.Tokens(jax.nn.log_softmax(logits), old, old, old, False, old, reward, old)
            mixture = losses.Mixture(losses.LossWeights(policy=1.0), objective, *clips)
            return -jnp.sum(jnp.exp(old) * mixture(tokens))

        return jax.grad(expectation)(logits)

    kept = np.abs(now - then) <= 0.3
    assert not kept.all() and (now > 2 * then).any()
    np.testing.assert_allclose(sampled("mask"), (now * kept * reward) @ scores, atol=1e-5)
    np.testing.assert_allclose(
        sampled("cispo", None, 1), (np.minimum(now, 2 * then) * reward) @ scores, atol=1e-5
    )
    on_policy = jax.grad(lambda logits: jax.nn.softmax(logits) @ reward)(logits)
    for unbounded in (sampled("mask", 1, 1), sampled("cispo", None, 1e9), sampled("clip", 1, 1e9)):
        np.testing.assert_allclose(unbounded, on_policy, atol=1e-5)


def test_only_the_student_carries_gradient():
    assert jax.grad(losses.reverse_kl, (1, 2))(-1.0, -1.5, -0.2) == (0, 0)
    assert jax.grad(losses.clipped_policy_gradient, (1, 2))(-1.0, -1.1, 0.5) == (0, 0)
