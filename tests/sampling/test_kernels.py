"""The accelerators' kernels for the paged cache: interpreted, and lowered or compiled for their devices."""

import dataclasses
import functools
import importlib
import importlib.util
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from agent_rl.model import NO_WINDOW, RunningSoftmax
from agent_rl.model.kinds import Attention, Kind
from agent_rl.sampling import Engine, Request, trial
from agent_rl.sampling.kernels import choice, plain
from agent_rl.sampling.kernels.common import Reading
from agent_rl.sampling.tables import NOWHERE, Blocks, Reader, Table
from tests.model.plain import plain_logprobs
from tests.sampling.test_sampler import PROMPT, finish
from tests.training import trees

ARCH = dataclasses.replace(trees.ARCH, heads=6, head_dim=64)
HAS_TRITON = bool(importlib.util.find_spec("jax.experimental.pallas.triton"))
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")


def module(name):
    if name == "triton" and not HAS_TRITON:
        pytest.skip("jax 0.12.2 has no Triton backend")
    if name == "hopper" and jax.__version_info__ < (0, 12):
        pytest.skip("this kernel is for jax 0.12")
    return importlib.import_module(f"agent_rl.sampling.kernels.{name}")


def interpreted(name):
    """The TPU's and the H100's interpreters model copies and barriers, and fill unwritten memory with NaN."""
    if name == "plain":
        return plain.read
    kernel, how = module(name), True
    if name == "tpu":
        how = kernel.pltpu.InterpretParams()
    if name == "hopper":
        how = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.params").InterpretGPUParams()
    return functools.partial(kernel.read, interpret=how)


def scattered(size, tokens, window, dim=64, group=3):
    """Blocks with part-filled pages anywhere, one that is padding, and each one's keys by position."""
    random, heads, entries = np.random.default_rng(0), 2, 12
    pages, counts = random.integers(1, 9, (3, entries)), random.integers(1, size + 1, (3, entries))
    counts[0, 9:], counts[1, 1:], counts[2], first = 0, 0, 0, np.array([5, 0, 0])
    ends = first + counts.sum(axis=1) - [counts[0, 8] + 1, 0, 0]  # Block 0 has a page ahead of its queries.
    positions = np.maximum(ends[:, None] - 1 - np.arange(tokens), NOWHERE)
    positions[0, 1:2] = NOWHERE
    table = Table(*(np.int32(x)[None] for x in (pages, counts, first)))
    blocks = Blocks(np.arange(3 * tokens).reshape(1, 3, tokens), None)
    places = jax.jit(Reader.places, static_argnums=2)(
        Reader(table, blocks), np.int32(positions).reshape(1, -1), size, [window]
    )
    places = jax.tree.map(lambda x: np.asarray(x)[0], places)
    places = places._replace(queries=np.repeat(places.queries, group, axis=1), begin=places.begin[:, 0])
    q = random.standard_normal((3, heads, tokens * group, dim), np.float32) / 4
    keys, values = random.standard_normal((2, 18 * heads, size, dim), np.float32)
    return Reading(q, keys, values, places, np.int32(9), np.int32(window), tokens), first


def dense(reading, first):
    """Softmax over each row's keys laid end to end, in float64."""
    q, keys, values = (np.float64(np.float32(x)) for x in reading[:3])
    pages, counts, out = (
        np.asarray(reading.places.pages),
        np.asarray(reading.places.counts),
        np.zeros(q.shape),
    )
    for block, head in np.ndindex(q.shape[:2]):
        rows = (reading.first + pages[block]) * q.shape[1] + head
        k, v = (
            np.concatenate([x[r, :n] for r, n in zip(rows, counts[block], strict=True)])
            for x in (keys, values)
        )
        for row, position in enumerate(np.asarray(reading.places.queries[block]) - first[block]):
            seen = slice(max(0, position + 1 - reading.window), max(0, position + 1))
            weights = np.exp(k[seen] @ q[block, head, row])
            out[block, head, row] = weights @ v[seen] / max(weights.sum(), 1e-30)
    return out


def attended(kernel, reading):
    return kernel(reading, RunningSoftmax.empty(reading.q.shape)).result()


@pytest.mark.parametrize(
    ("name", "tokens", "size"),
    [
        ("plain", 4, 16),
        ("triton", 4, 16),
        pytest.param("triton", 90, 256, marks=slow),
        pytest.param("tpu", 4, 128, marks=slow),
        pytest.param("hopper", 1, 128, marks=slow),
        pytest.param("hopper", 24, 128, marks=slow),
    ],
)
def test_each_kernel_gives_dense_attention_over_scattered_pages(name, tokens, size):
    kernel = interpreted(name)
    run = jax.jit(lambda reading: attended(kernel, reading._replace(tokens=tokens)))
    for window in (NO_WINDOW, size + 3):
        reading, first = scattered(size, tokens, window)
        if name == "hopper":  # Its products take no float32.
            reading = Reading(*(x.astype(jnp.bfloat16) for x in reading[:3]), *reading[3:])
        np.testing.assert_allclose(
            run(reading), dense(reading, first), atol=0.01 if name == "hopper" else 1e-5
        )


@pytest.mark.parametrize("window", [1, 19, 40, NO_WINDOW])
def test_a_block_reads_from_the_first_page_that_it_sees_to_the_last(window):
    (_, _, _, places, *_), first = scattered(16, 4, window)
    for block, (queries, counts) in enumerate(
        zip(places.queries.tolist(), places.counts.tolist(), strict=True)
    ):
        entries = enumerate(np.repeat(np.arange(len(counts)), counts).tolist(), first[block])
        seen = {entry for key, entry in entries if any(0 <= query - key < window for query in queries)}
        assert list(range(places.begin[block], places.end[block])) == (
            list(range(min(seen), max(seen) + 1)) if seen else []
        )


def engine_with(kernel, model):
    engine = Engine(model.architecture, model.mesh, model.dtype, (1,), 128, 8)
    engine.kernel = kernel
    return engine


def largest_gap(engine, model):
    """Three siblings that share a prompt and part inside a page, against the model without a cache."""
    prompts = [PROMPT + [n] * 3 for n in range(3)]
    with engine.using(model.variables):
        samples = finish(engine, [Request(n, ids, 4 + n, 1.0, n) for n, ids in enumerate(prompts)])
    rows = [(ids + sample.ids + [0] * 6)[:46] for ids, sample in zip(prompts, samples, strict=True)]
    expected = np.asarray(plain_logprobs(model.variables, model.architecture, rows))[:, 39:]
    return max(np.abs(row[: len(s.ids)] - s.logprobs).max() for row, s in zip(expected, samples, strict=True))


@slow
def test_a_kernel_that_passes_its_trial_samples_as_the_plain_model_does():
    """Split over two devices, with a window in one layer. The last has heads that take the plain path."""
    kinds = (Kind(Attention(2, 64), 24),) * 2 + (Kind(Attention(1, 8), 24),)
    arch = dataclasses.replace(ARCH, layers=3, pattern=kinds, windows=(NO_WINDOW, 20, NO_WINDOW))
    kernel, dims = interpreted("triton"), set()

    def watched(reading, softmax):
        dims.add(reading.q.shape[-1])
        return kernel(reading, softmax)

    model = trees.random_model(trees.mesh_of(1, 1, 2), arch=arch)
    with (engine := engine_with(watched, model)).using(model.variables):
        assert engine.kernel is watched
    plain_engine, dims = engine_with(None, model), set()
    results = []
    for one in (engine, plain_engine):
        with one.using(model.variables):
            results.append(finish(one, [Request(n, PROMPT + [n] * 3, 4 + n, 1.0, n) for n in range(3)]))
    assert dims == {64}
    for found, expected in zip(*results, strict=True):
        assert found.ids == expected.ids
        np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-5)


def refusing(reading, softmax):
    raise NotImplementedError("no such instruction")


def one_key_too_far(reading, softmax):
    return plain.read(reading._replace(window=reading.window + 1), softmax)


def test_an_error_in_a_kernel_fails_its_trial(caplog):
    assert not trial.passes(refusing, ARCH, trees.mesh_of(), "bfloat16", 16)
    assert "no such instruction" in caplog.text


@slow
def test_a_kernel_that_fails_its_trial_gives_way_with_one_warning(caplog):
    model = trees.random_model(arch=ARCH)
    for _ in range(2):
        assert largest_gap(engine := engine_with(one_key_too_far, model), model) < 1e-4
        assert engine.kernel is None
    (warning,) = (record.message for record in caplog.records if record.name == trial.__name__)
    assert "differs" in warning and "plain path" in warning


@pytest.mark.parametrize(
    ("kind", "generation", "dtype", "with_triton", "without"),
    [
        ("cpu", None, "bfloat16", None, None),
        ("TPU v5 lite", None, "bfloat16", "tpu", "tpu"),
        ("TPU v5 lite", None, "float32", None, None),
        ("NVIDIA H100 80GB HBM3", "9.0", "bfloat16", "triton", "hopper"),
        ("NVIDIA A100-SXM4-40GB", "8.0", "bfloat16", "triton", None),
        ("NVIDIA GeForce RTX 2080", "7.5", "bfloat16", None, None),
        ("AMD Instinct MI300X", "gfx942", "bfloat16", None, None),
    ],
)
def test_the_device_and_the_version_of_jax_choose_the_kernel(
    monkeypatch, kind, generation, dtype, with_triton, without
):
    device = types.SimpleNamespace(device_kind=kind, compute_capability=generation)
    for found, expected in ((True, with_triton), (None, without)):
        loader = types.SimpleNamespace(
            util=types.SimpleNamespace(find_spec=lambda _, found=found: found),
            import_module=lambda name: types.SimpleNamespace(read=name.rpartition(".")[2]),
        )
        monkeypatch.setattr(choice, "importlib", loader)
        assert choice.choose(device, dtype) == expected


def large(tokens, dim):
    """Qwen3-4B's four query heads to a key head, in bfloat16."""
    reading = scattered(choice.PAGE_SIZE, tokens, NO_WINDOW, dim, 4)[0]
    return Reading(*(x.astype(jnp.bfloat16) for x in reading[:3]), *reading[3:])


@slow
@pytest.mark.parametrize(("tokens", "dim"), [(1, 128), (128, 256), (16, 64)])
def test_the_tpu_kernel_lowers(tokens, dim):
    mesh = AbstractMesh((1,), ("tensor",), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
    reading = large(tokens, dim)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(functools.partial(attended, module("tpu").read)).trace(reading)
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@slow
@pytest.mark.parametrize(("tokens", "dim"), [(1, 128), (128, 128), (128, 256), (16, 64)])
@pytest.mark.parametrize(
    ("name", "topology"), [("triton", "a100:1"), ("triton", "h100:1"), ("hopper", "h100:1")]
)
def test_the_gpu_kernels_compile_and_copy_no_keys(name, topology, tokens, dim):
    pytest.importorskip("jax_cuda13_plugin", reason="it needs the extra plan-gpu: make test-gpu-compiler")
    from agent_rl.planning.topology import describe

    mesh = jax.sharding.Mesh(describe(topology).devices, ("card",))
    where = jax.NamedSharding(mesh, jax.P())
    reading = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x), sharding=where), large(tokens, dim)
    )
    keys = reading.keys.update(shape=(2**18, choice.PAGE_SIZE, dim))
    read = functools.partial(attended, module(name).read)
    with jax.set_mesh(mesh):
        mapped = jax.jit(jax.shard_map(read, in_specs=jax.P(), out_specs=jax.P(), check_vma=False))
        compiled = mapped.lower(reading._replace(keys=keys, values=keys)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < keys.size / 50
