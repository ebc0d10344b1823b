import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import agent_rl
from agent_rl import UsageError
from agent_rl.config import OptimizerConfig
from agent_rl.learning import logits, packing, programs, update
from agent_rl.losses import LossWeights, Mixture, Tokens
from agent_rl.runs.contract import load_method
from agent_rl.runs.optimizer import adamw, learning_rate
from tests import small
from tests.model.helpers import pack_logprobs
from tests.model.plain import plain_logprobs
from tests.training.trees import ARCH, mesh_of, plain_rows, random_episodes, random_model

LOSS = Mixture(LossWeights(policy=1.0, teacher=0.3, reference=0.1))


def make_batch(seed=0, **shape):
    episodes, rng = random_episodes(seed, **shape), np.random.default_rng(seed)
    batch = agent_rl.make_batch([episodes[start : start + 4] for start in range(0, len(episodes), 4)])
    teacher, reference = rng.normal(-4, 0.5, (2, batch.length))
    graded = batch.per_token([index % 3 for index in range(len(episodes))])
    return batch.replace(
        teacher_logp=np.where(graded, teacher, np.nan),
        reference_logp=reference,
        advantage=batch.per_token(rng.normal(size=len(episodes))),
    )


def make_state(mesh=None, **changes):
    return agent_rl.init(random_model(mesh), adamw(OptimizerConfig(**changes)))


def learn(state, batch, rate=1e-3, loss=LOSS, **options):
    options = {"pack_tokens": 128, "remat": "none", "optimizer_args": {"learning_rate": rate}} | options
    return agent_rl.update(state, batch, loss, **options)


@functools.cache
def reference():
    """The loss and its gradient with one turn to a row, dense attention and whole logits."""
    batch = make_batch()
    rows, masks = plain_rows(batch.episodes)

    def loss(variables):
        p = plain_logprobs(variables, ARCH, rows)[masks]
        ratio = jnp.exp(p - jax.lax.stop_gradient(p))

        def kl(other):
            return ratio * (jnp.exp(other - p) - 1 + p - other)

        terms = -ratio * batch.advantage + 0.3 * ~np.isnan(batch.teacher_logp) * kl(
            np.nan_to_num(batch.teacher_logp)
        )
        return jnp.mean(terms + 0.1 * kl(batch.reference_logp))

    return jax.jit(jax.value_and_grad(loss))(random_model().variables)


@pytest.mark.parametrize(
    ("mesh", "pack_tokens", "remat"),
    [((1, 1, 1), 128, "none"), ((1, 1, 1), 512, "full"), ((2, 2, 2), 128, "products")],
)
def test_the_shared_prompt_gradient_equals_the_plain_one(mesh, pack_tokens, remat):
    batch, model = make_batch(), make_state(mesh_of(*mesh)).model
    gradient, loss, _ = update.gradient(model, batch, batch.counted, LOSS, pack_tokens, remat)
    assert loss / batch.length == pytest.approx(float(reference()[0]), rel=1e-5)
    np.testing.assert_allclose(small.flat(gradient) / batch.length, small.flat(reference()[1]), atol=2e-6)


@pytest.mark.parametrize("mesh", [(1, 1, 1), (2, 2, 2)])
def test_one_device_and_eight_take_optaxs_clipped_adamw_step(mesh):
    state = make_state(mesh_of(*mesh), max_grad_norm=0.1, weight_decay=0.5)
    state, row = learn(state, make_batch(), remat="products")

    before, gradient = random_model().variables, reference()[1]
    decays = jax.tree.map_with_path(lambda path, _: "norm" not in path[-1].key, before)
    plain = optax.chain(
        optax.clip_by_global_norm(0.1), optax.adamw(1e-3, b2=0.99, weight_decay=0.5, mask=decays)
    )
    step, _ = plain.update(gradient, plain.init(before), before)
    assert row["grad_norm"] == pytest.approx(float(optax.tree.norm(gradient)), rel=1e-4)
    assert row["grad_norm"] > 0.1
    moved = small.flat(state.model.variables) - small.flat(before)
    np.testing.assert_allclose(moved, small.flat(step), atol=2e-5)


def test_uneven_micro_batches_share_one_denominator():
    batch, moments, idle = make_batch(3, groups=4), [], Mixture(LossWeights(policy=1.0, teacher=0.3))
    moves = batch.per_token([not 4 <= index < 8 for index in range(16)])  # A whole group carries no gradient.
    batch = batch.replace(
        advantage=moves * batch.advantage, teacher_logp=np.where(moves, batch.teacher_logp, np.nan)
    )
    for pack_tokens, loss in ((512, LOSS), (128, LOSS), (128, idle)):
        state, _ = learn(
            make_state(max_grad_norm=1e9),
            batch.replace(reference_logp=moves * np.nan),
            loss=loss,
            pack_tokens=pack_tokens,
        )
        moments.append(small.flat(state.optimizer_state.mu))
    cases = ((512, range(16)), (128, range(16)), (128, [*range(4), *range(8, 16)]))
    assert len({len(list(packing.pack(batch.segments(some), 1, size))) for size, some in cases}) == 3
    np.testing.assert_allclose(moments[1], moments[0], atol=2e-7)
    np.testing.assert_allclose(moments[2], moments[0], atol=2e-7)


def test_the_constant_denominator_ignores_lengths():
    _, row = learn(make_state(), batch := make_batch(), episode_tokens=6)
    assert row["loss"] == pytest.approx(float(reference()[0]) * batch.length / (8 * 6), rel=1e-5)


@pytest.mark.parametrize("objective", ["clip", "gspo", "cispo"])
@pytest.mark.parametrize("term", ["reverse_kl", "gated"])
def test_nan_in_masked_slots_moves_nothing(objective, term):
    mixture = Mixture(LOSS.weights, objective, importance_cap=2, teacher_term=term)
    values, mask = np.float32(np.random.default_rng(0).normal(-1, 0.2, (8, 6))), np.arange(6) < 4

    def loss(filler):
        tokens = Tokens(*np.where(mask, values, filler))._replace(graded=np.ones(6, bool))
        return jax.value_and_grad(lambda p: programs.masked_loss(tokens._replace(logp=p), mask, mixture))(
            tokens.logp
        )

    np.testing.assert_array_equal(small.flat(loss(np.nan)), small.flat(loss(-1.0)))
    assert np.isfinite(small.flat(loss(np.nan))).all() and not loss(np.nan)[1][4:].any()


def test_a_non_finite_step_leaves_weights_and_optimiser_alone_and_says_so():
    state, batch = make_state(), make_batch()
    before = small.flat((state.model.variables, state.optimizer_state))
    state, row = learn(state, batch.replace(advantage=np.where(np.arange(batch.length) == 3, np.inf, 1)))
    assert (row["updates"], row["non_finite_updates"]) == (0, 1)
    np.testing.assert_array_equal(small.flat((state.model.variables, state.optimizer_state)), before)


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
        return pack_logprobs(variables, pack, jnp.float32(1), ARCH).sum()

    with jax.set_mesh(model.mesh):
        compiled = jax.jit(jax.grad(total)).lower(model.variables, packing.empty_pack(1, tokens)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens * tokens / 4


def test_ten_ragged_steps_compile_at_most_once_for_each_bucket(caplog):
    state = make_state(b1=0.5)  # This and the clip are settings that no other test compiles.
    with jax.log_compiles():
        for step in range(10):
            batch = make_batch(step, groups=1 + step % 3, prompt=3 + 5 * step, turns=1 + step % 3)
            loss = Mixture(LossWeights(policy=1.0, reference=0.1 + step), clip_low=0.1)
            state, _ = learn(state, batch, 1e-3 / (1 + step), loss)
    assert caplog.text.count("Compiling jit(accumulate)") == len(packing.buckets(128, 128))
    assert caplog.text.count("Compiling jit(apply)") == 1


def spied_signals(monkeypatch):
    seen, gradient = [], update.gradient
    monkeypatch.setattr(update, "gradient", lambda *given: seen.append(given) or gradient(*given))
    return seen


def test_later_updates_measure_their_ratio_against_the_weights_that_acted(monkeypatch):
    batch, calls, before = make_batch(), spied_signals(monkeypatch), []
    rows, masks = plain_rows(batch.episodes)
    state, row = learn(make_state(), batch, 1e-2, minibatches=2, epochs=2, watch=before.append)
    assert row["updates"] == state.optimizer_state.count == 4 and state.version == 1
    (logp,) = before
    np.testing.assert_allclose(logp, plain_logprobs(random_model().variables, ARCH, rows)[masks], atol=1e-5)
    np.testing.assert_array_equal(calls[-1][1].old_logp, logp)
    assert np.isnan(batch.old_logp).all()


def test_gspo_gets_each_episodes_mean_log_ratio(monkeypatch):
    batch, loss, before = make_batch(), Mixture(LOSS.weights, "gspo"), []
    state, _ = learn(make_state(), batch, 1e-2, loss, watch=before.append)
    rows, masks = plain_rows(batch.episodes)
    gaps = np.asarray(plain_logprobs(state.model.variables, ARCH, rows))[masks] - before[0]
    calls = spied_signals(monkeypatch)
    learn(make_state(), batch, 1e-2, loss, epochs=2)
    for span in batch.spans:
        np.testing.assert_allclose(calls[-1][-1][span], gaps[span].mean(), atol=1e-4)


def test_the_schedule_by_hand():
    linear = OptimizerConfig(warmup_steps=1, schedule="linear")
    assert [learning_rate(linear, 8, step, 5) for step in range(1, 6)] == [4, 8, 6, 4, 2]
    cosine = OptimizerConfig(schedule="cosine")
    assert [learning_rate(cosine, 8, step, 3) for step in (1, 2, 3)] == pytest.approx([8, 6, 2])


def averaged(tokens):
    return tokens.logp.mean()


def test_a_users_loss_of_the_wrong_shape_is_refused_by_name():
    with pytest.raises(UsageError, match="test_update:averaged must return one value for each token"):
        load_method(small.config(losses=["tests.training.test_update:averaged"]))


def test_bfloat16_moments_follow_a_decay_that_rounding_to_the_nearest_would_undo():
    optimizer, weights = adamw(OptimizerConfig(b2=0.999, moments="bfloat16")), {"kernel": jnp.zeros(4096)}
    first = optimizer.init(weights)._replace(nu={"kernel": jnp.ones(4096, jnp.bfloat16)})
    last = jax.lax.fori_loop(
        0, 500, lambda _, m: optimizer.update(weights, m, weights, learning_rate=1.0)[1], first
    )
    assert last.mu["kernel"].dtype == last.nu["kernel"].dtype == jnp.bfloat16
    assert np.asarray(last.nu["kernel"], np.float64).mean() == pytest.approx(0.999**500, rel=0.005)
