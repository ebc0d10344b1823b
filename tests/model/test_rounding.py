"""Rounding to bfloat16, against NumPy's own and against exact means."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agent_rl.model import load_pretrained, make_mesh, rounding
from tests import small


def rounded(values):
    return np.asarray(values).astype(jnp.bfloat16).astype(np.float32)


def published(count=400_000):
    return rounded(np.random.default_rng(0).normal(0, 0.1, count))


def spread(values, seed=0):
    return np.asarray(rounding.spread({"kernel": jnp.asarray(values)}, seed)["kernel"])


def test_every_bfloat16_number_is_spread_within_its_own_cell():
    every = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    every = every[np.isfinite(every)]
    every = np.tile(every[(np.abs(every) >= np.finfo(np.float32).tiny) | (every == 0)], 16)
    np.testing.assert_array_equal(rounded(spread(every)), every)


@pytest.mark.parametrize("change", [1e-6, -1e-6, 1e-5, 1e-3])
@pytest.mark.parametrize("weights", [published(), np.full(400_000, 0.0625, "float32")], ids=["any", "2**-4"])
def test_a_small_update_reaches_the_rounded_weights_without_bias(weights, change):
    arrived = (rounded(spread(weights) + np.float32(change)) - weights) / change
    assert abs(arrived.mean() - 1) < 4 * arrived.std() / len(arrived) ** 0.5 + 0.01 < 0.2


def test_places_in_the_cells_differ_by_seed_and_by_model():
    weights, other = published(), published()
    other[0] += 1
    offsets = [
        (spread(values, seed) - values)[1:] for values, seed in ((weights, 0), (weights, 1), (other, 0))
    ]
    assert np.abs(np.corrcoef(offsets) - np.eye(3)).max() < 0.02


def test_narrowing_keeps_a_small_fine_tuning_and_leaves_bfloat16_numbers_alone():
    def narrowed(values):
        return np.asarray(rounding.cast({"kernel": jnp.asarray(values)}, "bfloat16")["kernel"], np.float32)

    weights = published()
    np.testing.assert_array_equal(narrowed(weights), weights)
    tuned = weights * np.float32(1 + 2**-11)
    np.testing.assert_array_equal(rounded(tuned), weights)
    assert np.mean((narrowed(tuned) - weights) / weights) == pytest.approx(2**-11, rel=0.03)


def test_no_mesh_changes_the_rounding_or_the_spreading(checkpoint_of):
    meshes = (None, make_mesh(2, 2, 2), make_mesh(1, 8, 1))
    loaded = [
        load_pretrained(checkpoint_of("qwen2"), "bfloat16", mesh).variables["params"] for mesh in meshes
    ]
    masters = [rounding.spread(params, 3) for params in loaded]
    for params, trained in zip(loaded, masters, strict=True):
        np.testing.assert_array_equal(small.flat(params), small.flat(loaded[0]))
        np.testing.assert_array_equal(small.flat(trained), small.flat(masters[0]))
        np.testing.assert_array_equal(small.flat(rounding.policy(trained, "bfloat16")), small.flat(params))
        layouts = jax.tree.map(lambda a, b: a.sharding.is_equivalent_to(b.sharding, a.ndim), params, trained)
        assert all(jax.tree.leaves(layouts))


def test_the_gradient_of_a_rounded_value_is_not_rounded():
    x, cotangent = jnp.asarray(spread(published(64))), np.linspace(1, 2, 64, dtype="float32")
    value, back = jax.vjp(jax.jit(lambda x: rounding.nearest(x, "bfloat16")), x)
    np.testing.assert_array_equal(value, rounded(x))
    np.testing.assert_array_equal(back(cotangent)[0], cotangent)
