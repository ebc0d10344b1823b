import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn_rules
from jax.sharding import AbstractDevice, AbstractMesh

from agent_rl.learning import packing, scoring
from agent_rl.model import NO_WINDOW, Architecture, forward, fused, init_params, make_mesh
from agent_rl.model.attention import tree_attention
from agent_rl.runs import check

ARCH = Architecture(64, 32, 32, 2, heads=4, kv_heads=2, head_dim=64, context=512, windows=(NO_WINDOW, 40))
KERNELS = {name: functools.partial(getattr(fused, name), interpret=True) for name in ("splash", "cudnn")}


@pytest.fixture(autouse=True)
def short_bands(monkeypatch):
    """Rows of 384 tokens then have three bands."""
    monkeypatch.setattr(fused, "_SPLASH_MASK_ENTRIES", 128 * 384)
    monkeypatch.setattr(fused, "_CUDNN_SMALLEST_BAND", 128)


def mesh_of(fsdp, tensor):
    return make_mesh(1, fsdp, tensor, jax.devices()[: fsdp * tensor])


def siblings():
    """Two prompts, each with episodes that part at different tokens, and padding after them."""
    random, paths = np.random.default_rng(0), []
    for prompt in (130, 21):
        stem = random.integers(64, size=prompt + 30)
        paths += [np.concatenate([stem[: prompt + cut], random.integers(64, size=25)]) for cut in (0, 9, 30)]
    segments = [packing.Segment(ids.astype(np.int32), np.array([len(ids) - 1]), 0) for ids in paths]
    (packed,) = packing.pack(segments, 1, 384)
    assert 256 < packed.tokens < 384 < sum(map(len, paths))
    return packed.pack


@pytest.mark.parametrize("name", KERNELS)
def test_the_decoder_has_the_same_values_and_gradients_with_either_kernel(name):
    """In float32, where a single wrong key shows. The scan traces each layer's window."""
    mesh, pack = mesh_of(1, 1), siblings()
    params = init_params(ARCH, jax.random.key(0), mesh)
    direction = np.random.default_rng(1).normal(size=(1, 384, ARCH.width))

    def results(kernel):
        def loss(params):
            attend = tree_attention(pack.tree, lambda *_: kernel)
            arguments = ({"params": params}, ARCH, pack.tokens, pack.tree.positions, attend)
            hidden, _ = forward(*arguments, dtype="float32", remat="full")
            return jnp.sum(hidden * direction), hidden

        with jax.set_mesh(mesh):
            return jax.tree.leaves(jax.jit(jax.grad(loss, has_aux=True))(params))

    for found, expected in zip(results(KERNELS[name]), results(None), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", KERNELS)
def test_either_kernel_agrees_in_bfloat16_on_a_mesh(name):
    assert 0 < check.kernel_gap(KERNELS[name], ARCH, mesh_of(2, 2), 384) < check.KERNEL_GAP / 2


@pytest.mark.parametrize("fault", ["siblings", "window"])
def test_the_comparison_catches_a_kernel_that_sees_too_much(fault):
    def faulty(q, k, v, positions, ends, window):
        ends, window = (ends + len(q), window) if fault == "siblings" else (ends, window + 1)
        return KERNELS["cudnn"](q, k, v, positions, ends, window)

    arch = dataclasses.replace(ARCH, windows=(NO_WINDOW if fault == "siblings" else 40,))
    assert check.kernel_gap(faulty, arch, mesh_of(1, 1), 128) > check.KERNEL_GAP


def test_the_gpu_kernel_lowers_to_cudnn_calls(monkeypatch):
    monkeypatch.setattr(cudnn_rules, "check_cudnn_version", lambda: 91000)
    mesh = mesh_of(1, 2)
    tree = scoring.split_rows(siblings().tree, mesh)

    def total(q, k, v):
        attend = tree_attention(tree, lambda *_: fused.cudnn)
        return attend(q, k, v, jnp.int32(0), jnp.int32(40), None)[0].astype(float).sum()

    q, k = (jax.ShapeDtypeStruct((1, 384, heads, 64), jnp.bfloat16) for heads in (4, 2))
    with jax.set_mesh(mesh):
        text = (
            jax.jit(jax.grad(total, (0, 1, 2))).trace(q, k, k).lower(lowering_platforms=("cuda",)).as_text()
        )
    assert "__cudnn$fmhaScaleBiasSoftmax(" in text.replace('"', "")
    assert "__cudnn$fmhaScaleBiasSoftmaxBackward" in text


@pytest.mark.parametrize(
    ("kind", "generation", "dtype", "tokens", "head_dim", "expected"),
    [
        ("cpu", None, "bfloat16", 1024, 128, None),
        ("TPU v5 lite", None, "bfloat16", 1024, 128, fused.splash),
        ("TPU v5 lite", None, "float32", 1024, 128, None),
        ("TPU v6 lite", None, "bfloat16", 192, 128, None),
        ("TPU v6 lite", None, "bfloat16", 1024, 16, None),
        ("NVIDIA H100 80GB HBM3", "9.0", "bfloat16", 192, 256, fused.cudnn),
        ("NVIDIA H100 80GB HBM3", "9.0", "float32", 1024, 128, None),
        ("NVIDIA A100-SXM4-40GB", "8.0", "bfloat16", 1024, 128, fused.cudnn),
        ("NVIDIA A100-SXM4-40GB", "8.0", "bfloat16", 1024, 256, None),
        ("NVIDIA GeForce RTX 2080", "7.5", "bfloat16", 1024, 128, None),
        ("AMD Instinct MI300X", "gfx942", "bfloat16", 1024, 128, None),
    ],
)
def test_the_devices_choose_the_kernel(monkeypatch, kind, generation, dtype, tokens, head_dim, expected):
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(compute_capability=generation)])
    mesh = AbstractMesh((1,), ("tensor",), abstract_device=AbstractDevice(kind, None, ""))
    assert fused.choose(mesh, jnp.dtype(dtype), tokens, head_dim) is expected
