"""Exact divergences, against whole logits and automatic differentiation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import agent_rl
from agent_rl import losses
from agent_rl.learning import packing, update
from agent_rl.learning.divergences import Form, Teacher, divergences
from agent_rl.learning.logits import Targets
from tests import small
from tests.training.trees import ARCH, mesh_of, random_episodes, random_model


def plain(student, teacher, kind, top_k):
    p, q = jax.nn.softmax(student), jax.nn.softmax(teacher)
    if top_k:
        order = jnp.argsort(-q, axis=-1)
        p, q = (jnp.take_along_axis(x, order, axis=-1) for x in (p, q))
        p, q = (jnp.concatenate([x[..., :top_k], x[..., top_k:].sum(-1, keepdims=True)], -1) for x in (p, q))

    def kl(a, b):
        return (a * jnp.log(a / b)).sum(-1)

    return {
        "forward_kl": kl(q, p),
        "reverse_kl": kl(p, q),
        "js": (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2,
    }[kind]


@pytest.mark.parametrize(
    ("kind", "top_k", "sizes", "cap"),
    [
        ("forward_kl", None, (1, 1, 1), None),
        ("reverse_kl", None, (2, 2, 2), 3.0),
        ("js", None, (2, 2, 2), None),
        ("forward_kl", 5, (2, 2, 2), None),
        ("reverse_kl", 30, (2, 2, 2), None),
        ("js", 1, (1, 1, 1), 3.0),
    ],
)
def test_values_and_gradients_are_the_plain_ones(kind, top_k, sizes, cap):
    rows, rng = sizes[0] * sizes[1], np.random.default_rng(0)
    shapes = [(rows, 64, 16), (48, 16), (rows, 256, 8), (48, 8), (rows, 256)]
    hidden, embedding, states, other, weights = (np.float32(rng.normal(0, 0.6, shape)) for shape in shapes)
    nodes, weights[:, 200:] = rng.integers(64, size=(rows, 256), dtype=np.int32), 0
    targets, teacher = (
        Targets(nodes, nodes, np.full(rows, 200)),
        Teacher(states, other, Form(kind, top_k, None)),
    )

    def ours(hidden, embedding):
        return (
            divergences(hidden, embedding, targets, jnp.float32(0.7), teacher, "float32", cap) * weights
        ).sum()

    def expected(hidden, embedding):
        logits = jnp.take_along_axis(hidden, nodes[..., None], axis=1) @ embedding.T
        logits = cap * jnp.tanh(logits / cap) if cap else logits
        return (plain(logits / 0.7, states @ other.T / 0.7, kind, top_k) * weights).sum()

    with jax.set_mesh(mesh_of(*sizes)):
        found = jax.jit(jax.value_and_grad(ours, (0, 1)))(hidden, embedding)
    wanted = jax.jit(jax.value_and_grad(expected, (0, 1)))(hidden, embedding)
    np.testing.assert_allclose(small.flat(found), small.flat(wanted), atol=2e-4, rtol=1e-4)


def test_no_array_of_tokens_by_vocabulary_exists():
    tokens, vocabulary = 2048, 16384
    targets, embedding = packing.empty_pack(1, tokens, 1).targets, jnp.zeros((vocabulary, 16))

    def total(hidden, embedding, targets, teacher):
        return divergences(hidden, embedding, targets, jnp.float32(1), teacher, "float32", None).sum()

    hidden = jnp.zeros((1, tokens, 16))
    with jax.set_mesh(mesh_of()):
        lowered = jax.jit(jax.value_and_grad(total, (0, 1))).lower(
            hidden, embedding, targets, Teacher(hidden, embedding, Form("forward_kl", None, None))
        )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < tokens * vocabulary * 4 * 0.75


@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 2, 2)])
def test_a_batchs_divergence_is_the_sum_over_every_next_token(sizes):
    """The teacher is narrower, and grades only some of the episodes."""
    mesh, episodes = mesh_of(*sizes), random_episodes(0, groups=1, prompt=20, turns=2)
    student, teacher = random_model(mesh), random_model(mesh, 1, dataclasses.replace(ARCH, width=8))
    batch = agent_rl.teach(teacher, agent_rl.make_batch([episodes]), episodes=[0, 3], pack_tokens=128)
    loss = losses.Mixture(losses.LossWeights(teacher=1.0), teacher_term="exact")
    model = agent_rl.init(student, optax.sgd(1.0)).model
    _, value, _ = update.gradient(model, batch, batch.counted, loss, 128, "none")

    prefixes = [s.ids[:place].tolist() for s in batch.segments([0, 3]) for place in s.actions]
    turns = [
        agent_rl.Turn(context=ids, starts_segment=True, tokens=[token])
        for ids in prefixes
        for token in range(ARCH.vocab_size)
    ]
    every = agent_rl.make_batch([[agent_rl.Episode(episodes[0].task, turns=turns)]])
    p, q = (agent_rl.score(one, every, pack_tokens=128) for one in (student, teacher))
    assert value == pytest.approx((np.exp(q) * (q - p)).sum(), rel=1e-4)


def test_the_entropy_terms_expected_gradient_is_the_entropys():
    logits, old = np.float32(np.random.default_rng(0).normal(size=(2, 5)))
    old = jax.nn.log_softmax(old)
    sampled = jax.value_and_grad(lambda x: (jnp.exp(old) * losses.entropy(jax.nn.log_softmax(x), old)).sum())
    exact = jax.value_and_grad(lambda x: -(jax.nn.softmax(x) * jax.nn.log_softmax(x)).sum())
    np.testing.assert_allclose(small.flat(sampled(logits)), small.flat(exact(logits)), atol=1e-6)


def test_the_dual_clip_bounds_only_a_negative_advantage_with_a_large_ratio():
    advantage, zeros = np.float32([-2, -2, 2]), np.zeros(3, np.float32)

    def terms(logp):
        tokens = losses.Tokens(logp, zeros, zeros, zeros, zeros > 0, zeros, advantage, zeros)
        return losses.Mixture(dual_clip=3.0)(tokens)

    logp = np.log(np.float32([2, 5, 5]))
    np.testing.assert_allclose(terms(logp), [4, 6, -2.56], rtol=1e-5)
    np.testing.assert_allclose(jax.grad(lambda x: terms(x).sum())(logp), [4, 0, 0], rtol=1e-5)
