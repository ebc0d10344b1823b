import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from agent_rl import UsageError
from agent_rl.config import OptimizerConfig
from agent_rl.learning import logits, packing, scoring, update
from agent_rl.learning.batch import Batch
from agent_rl.learning.speed import Meter
from agent_rl.losses import Tokens
from agent_rl.runs.learner import Learner, Lesson, learning_rate, make_objective
from tests import small
from tests.model.plain import plain_logprobs
from tests.training.trees import ARCH, mesh_of, plain_rows, random_episodes, random_model

WEIGHTS = update.Weights(policy=1.0, teacher=0.3, reference=0.1)
TEMPERATURE = 1.0


def make_lesson(seed=0, **shape):
    batch, rng = Batch(random_episodes(seed, **shape)), np.random.default_rng(seed)
    batch.teacher_logp, batch.reference_logp = np.float32(rng.normal(-4, 0.5, (2, batch.length)))
    for index, span in enumerate(batch.spans):
        batch.advantage[span], batch.graded[span] = rng.normal(), index % 3
    everything = range(len(batch.spans))
    return Lesson(batch, WEIGHTS, TEMPERATURE, everything, everything)


def make_learner(mesh=None, **changes):
    config = small.config(**{"optimizer__pack_tokens": 128, **changes})
    learner = Learner(random_model(mesh), config, make_objective(config))
    learner.begin_stage(())
    return learner


@functools.cache
def reference():
    """The loss and its gradient with one turn to a row, dense attention and whole logits."""
    batch = make_lesson().batch
    rows, masks = plain_rows(batch.episodes)

    def loss(variables):
        p = plain_logprobs(variables, ARCH, rows)[masks]
        ratio = jnp.exp(p - jax.lax.stop_gradient(p))

        def kl(other):
            return ratio * (jnp.exp(other - p) - 1 + p - other)

        terms = -ratio * batch.advantage + 0.3 * batch.graded * kl(batch.teacher_logp)
        return jnp.mean(terms + 0.1 * kl(batch.reference_logp))

    return jax.jit(jax.value_and_grad(loss))(random_model().variables)


@pytest.mark.parametrize(
    ("mesh", "pack_tokens", "remat"),
    [((1, 1, 1), 128, "none"), ((1, 1, 1), 512, "full"), ((2, 2, 2), 128, "products")],
)
def test_the_shared_prompt_gradient_equals_the_plain_one(mesh, pack_tokens, remat):
    lesson, learner = (
        make_lesson(),
        make_learner(mesh_of(*mesh), optimizer__pack_tokens=pack_tokens, model__remat=remat),
    )
    gradient, loss, _ = learner.gradient(lesson, lesson.trained, Meter())
    assert loss / lesson.batch.length == pytest.approx(float(reference()[0]), rel=1e-5)
    np.testing.assert_allclose(
        small.flat(gradient) / lesson.batch.length, small.flat(reference()[1]), atol=2e-6
    )


@pytest.mark.parametrize("mesh", [(1, 1, 1), (2, 2, 2)])
def test_one_device_and_eight_take_optaxs_clipped_adamw_step(mesh):
    settings = {"optimizer__max_grad_norm": 0.1, "optimizer__weight_decay": 0.5, "model__remat": "products"}
    learner = make_learner(mesh_of(*mesh), **settings)
    row, _ = learner.learn(make_lesson(), 1e-3, 1, Meter())

    before, gradient = random_model().variables, reference()[1]
    decays = jax.tree.map_with_path(lambda path, _: "norm" not in path[-1].key, before)
    plain = optax.chain(
        optax.clip_by_global_norm(0.1), optax.adamw(1e-3, b2=0.99, weight_decay=0.5, mask=decays)
    )
    step, _ = plain.update(gradient, plain.init(before), before)
    assert row["grad_norm"] == pytest.approx(float(optax.tree.norm(gradient)), rel=1e-4)
    assert row["grad_norm"] > 0.1
    moved = small.flat(learner.state["trainable"]) - small.flat(before)
    np.testing.assert_allclose(moved, small.flat(step), atol=2e-5)


def test_uneven_micro_batches_share_one_denominator():
    lesson, moments, parts = make_lesson(3, groups=4), [], set()
    for index in range(4, 8):  # A whole group carries no gradient.
        span = lesson.batch.spans[index]
        lesson.batch.advantage[span], lesson.batch.graded[span], lesson.batch.reference_logp[span] = (
            0,
            0,
            np.nan,
        )
    for pack_tokens, trained in ((512, range(16)), (128, range(16)), (128, [*range(4), *range(8, 16)])):
        learner = make_learner(optimizer__pack_tokens=pack_tokens, optimizer__max_grad_norm=1e9)
        learner.learn(dataclasses.replace(lesson, trained=trained), 1e-3, 1, Meter())
        moments.append(small.flat(learner.state["optimizer"].mu))
        parts.add(len(list(packing.pack(lesson.batch.segments(trained), 1, pack_tokens))))
    assert len(parts) == 3
    np.testing.assert_allclose(moments[1], moments[0], atol=2e-7)
    np.testing.assert_allclose(moments[2], moments[0], atol=2e-7)


def test_the_constant_denominator_ignores_lengths():
    lesson = make_lesson()
    row, _ = make_learner(grpo__constant_denominator=True).learn(lesson, 1e-3, 1, Meter())
    assert row["loss"] == pytest.approx(float(reference()[0]) * lesson.batch.length / (8 * 6), rel=1e-5)


@pytest.mark.parametrize("objective", ["clip", "gspo", "cispo"])
@pytest.mark.parametrize("term", ["reverse_kl", "gated"])
def test_nan_in_masked_slots_moves_nothing(objective, term):
    config = small.config(grpo__objective=objective, grpo__importance_cap=2, teacher__term=term)
    values, mask = np.float32(np.random.default_rng(0).normal(-1, 0.2, (8, 6))), np.arange(6) < 4

    def loss(filler):
        tokens = Tokens(*np.where(mask, values, filler))._replace(graded=np.ones(6, bool))
        return jax.value_and_grad(update.masked_loss)(
            tokens.logp, tokens, mask, WEIGHTS, make_objective(config)
        )

    np.testing.assert_array_equal(small.flat(loss(np.nan)), small.flat(loss(-1.0)))
    assert np.isfinite(small.flat(loss(np.nan))).all() and not loss(np.nan)[1][4:].any()


def test_a_non_finite_step_leaves_weights_and_optimiser_alone_and_says_so():
    learner, lesson = make_learner(), make_lesson()
    before = small.flat(learner.state)
    lesson.batch.advantage[3] = np.inf
    row, _ = learner.learn(lesson, 1e-3, 1, Meter())
    assert (row["updates"], row["non_finite_updates"]) == (0, 1)
    np.testing.assert_array_equal(small.flat(learner.state), before)


def test_the_backward_pass_keeps_no_logits():
    tokens, vocabulary = 2048, 16384
    pack = packing.empty_pack(1, tokens)

    def total(hidden, embedding, targets):
        return logits.target_logprobs(hidden, embedding, targets, jnp.float32(1), "float32").sum()

    with jax.set_mesh(mesh_of()):
        arguments = (jnp.zeros((1, tokens, 16)), jnp.zeros((vocabulary, 16)), pack.targets)
        memory = jax.jit(jax.value_and_grad(total, (0, 1))).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < tokens * vocabulary * 4 / 4


def test_a_long_rows_gradient_has_no_tokens_by_tokens_array():
    tokens, model = 16384, random_model()

    def total(variables, pack):
        return scoring.pack_logprobs(variables, pack, jnp.float32(1), ARCH, "float32", "full").sum()

    with jax.set_mesh(model.mesh):
        compiled = jax.jit(jax.grad(total)).lower(model.variables, packing.empty_pack(1, tokens)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens * tokens / 4


def test_ten_ragged_steps_compile_at_most_once_for_each_bucket(caplog):
    learner = make_learner(optimizer__b1=0.5, grpo__clip_low=0.1)  # Settings that no other test compiles.
    with jax.log_compiles():
        for step in range(10):
            lesson = make_lesson(step, groups=1 + step % 3, prompt=3 + 5 * step, turns=1 + step % 3)
            learner.learn(lesson, 1e-3 / (1 + step), step, Meter())
    assert caplog.text.count("Compiling jit(accumulate)") == len(packing.buckets(128, 128))
    assert caplog.text.count("Compiling jit(apply)") == 1


def test_later_updates_measure_their_ratio_against_the_weights_that_acted():
    lesson, learner = make_lesson(), make_learner(optimizer__minibatches=2, optimizer__epochs=2)
    rows, masks = plain_rows(lesson.batch.episodes)
    row, before = learner.learn(lesson, 1e-2, 1, Meter())
    assert row["updates"] == learner.state["optimizer"].count == 4
    np.testing.assert_allclose(before, plain_logprobs(random_model().variables, ARCH, rows)[masks], atol=1e-5)
    np.testing.assert_array_equal(lesson.batch.old_logp, before)


def test_gspo_gets_each_episodes_mean_log_ratio():
    lesson, first = make_lesson(), make_learner(grpo__objective="gspo")
    _, before = first.learn(lesson, 1e-2, 1, Meter())
    rows, masks = plain_rows(lesson.batch.episodes)
    gaps = np.asarray(plain_logprobs(first.state["trainable"], ARCH, rows))[masks] - before
    lesson = make_lesson()
    make_learner(grpo__objective="gspo", optimizer__epochs=2).learn(lesson, 1e-2, 1, Meter())
    for span in lesson.batch.spans:
        np.testing.assert_allclose(lesson.batch.episode_log_ratio[span], gaps[span].mean(), atol=1e-4)


def test_the_schedule_by_hand():
    linear = OptimizerConfig(warmup_steps=1, schedule="linear")
    assert [learning_rate(linear, 8, step, 5) for step in range(1, 6)] == [4, 8, 6, 4, 2]
    cosine = OptimizerConfig(schedule="cosine")
    assert [learning_rate(cosine, 8, step, 3) for step in (1, 2, 3)] == pytest.approx([8, 6, 2])


def averaged(tokens):
    return tokens.logp.mean()


def test_a_users_loss_of_the_wrong_shape_is_refused_by_name():
    with pytest.raises(UsageError, match="test_update:averaged must return one value for each token"):
        make_objective(small.config(losses=["tests.training.test_update:averaged"]))
