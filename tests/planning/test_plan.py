import dataclasses
import gc
import importlib.util
import json
import math
import os
import re
import subprocess
import sys
import types

import jax
import pytest

import agent_rl
from agent_rl import presets
from agent_rl.commands import main
from agent_rl.learning import speed
from agent_rl.learning.state import begin
from agent_rl.model import NO_WINDOW, Architecture, Model, init_params
from agent_rl.planning import plan, plan_text, timing, topology
from agent_rl.planning.chips import Chip
from agent_rl.rollout.sampler import make_engine
from agent_rl.runs.optimizer import adamw
from agent_rl.sampling import memory

GIB = 2**30
SMALL = {
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
    "tie_word_embeddings": True,
}


def small_flags(folder):
    (folder / "config.json").write_text(json.dumps(SMALL))
    values = {"model.name": folder, "mesh.tensor": 2, "skills.writer": "builtin", "rollout.concurrency": 8}
    values |= {"rollout.max_tokens": 512, "rollout.max_reply_tokens": 64, "optimizer.pack_tokens": 1024}
    return [f"--config.{key}={value}" for key, value in values.items()]


@pytest.fixture
def planned(monkeypatch):
    """Plans for CPU devices with a TPU's capacity. Nothing is compiled: each program needs `working`."""

    def make(flags, chips=8, capacity=16 * GIB, working=GIB):
        monkeypatch.setattr(plan, "_compile", lambda *_: (working, ""))
        stand_in = types.SimpleNamespace(lower=lambda *arguments, **static: None)
        for name in (
            "programs.prefill",
            "programs.decode",
            "scoring.score_pack",
            "options.score_pack",
            "accumulate",
            "apply",
        ):
            monkeypatch.setattr(f"agent_rl.planning.plan.{name}", stand_in)
        devices = jax.devices()[:chips]
        chips = topology.Slice(Chip(capacity, 1e14, 1e12, "cpu"), capacity, devices, devices)
        return plan.make_plan(presets.resolve("sokoban_qwen3_4b", flags), chips, lambda _: None)

    return make


def test_qwen3_4b_takes_what_its_published_size_implies(planned):
    result, weights = planned(["grpo.kl=0.1"], capacity=32 * GIB), 4.022e9
    expected = {"trained weights": 4, "optimiser state": 8, "reference snapshot": 4, "skill writer": 2}
    assert result.held == pytest.approx({name: size * weights / 8 for name, size in expected.items()}, 1e-3)
    parts = {phase.name: phase.parts for phase in result.phases}
    assert list(parts) == ["sampling", "skill writer's sampling", "teacher's scoring", "update"]
    assert parts["sampling"]["sampling copy"] == pytest.approx(2 * weights / 4, 1e-3)
    assert parts["sampling"]["cache"] == (result.sampler.cache_tokens + 64) * 147_456 // 4
    assert parts["update"]["gradient"] == result.held["trained weights"]


def test_a_frozen_base_is_its_own_sampling_copy_and_a_teacher_is_counted(planned):
    flags = ["mesh.tensor=1", "model.lora_rank=32", "method=opd", "teacher.model=Qwen/Qwen3-8B"]
    result = planned(flags, chips=1, capacity=32 * GIB)
    assert result.held["frozen base"] == pytest.approx(2 * 4.022e9, 1e-3)
    assert result.held["teacher"] == pytest.approx(2 * 8.191e9, 1e-3)
    assert result.phases[0].parts["sampling copy"] == 0


def test_what_does_not_fit_is_named_with_its_cures(planned):
    result = planned(["mesh.tensor=1", "model.remat=none"], chips=4, capacity=18 * GIB, working=3 * GIB)
    text = "\n".join(plan_text.lines(result, "v5e:2x2"))
    assert {"sampling", "update"} <= {phase.name for phase in result.overflowing}
    assert "It does not fit" in text and "not compiled, since the arrays alone overflow" in text
    for cure in ("mesh.tensor=4", "model.lora_rank=32", "model.remat=full", "skills.writer=endpoint"):
        assert f"--config.{cure}," in text
    assert "grpo.kl" not in text and "cache_tokens" not in text


LORA = ["method=grpo", "mesh.tensor=1", "model.lora_rank=32"]


def test_with_a_lag_the_cache_stays_during_the_update_and_the_smaller_one_that_is_offered_fits(planned):
    sizes = {"chips": 1, "capacity": 64 * GIB, "working": 14 * GIB}
    assert not planned([*LORA, "rollout.cache_tokens=280000"], **sizes).overflowing
    ahead = planned([*LORA, "rollout.lag=1"], **sizes | {"working": 16 * GIB})
    sampling, update = (phase.parts for phase in ahead.phases)
    assert update["cache"] == sampling["cache"] and update["second copy"] == update["gradient"]
    (cure,) = re.findall(r"--config.(rollout.cache_tokens=\d+)", "\n".join(plan_text.lines(ahead, "x")))
    assert not planned([*LORA, "rollout.lag=1", cure], **sizes | {"working": 16 * GIB}).overflowing


def test_split_devices_are_counted_apart(planned):
    result = planned(
        ["method=grpo", "mesh.tensor=2", "rollout.devices=4", "rollout.lag=1"], capacity=32 * GIB
    )
    sampling, update = result.phases
    assert result.held["trained weights"] == pytest.approx(4 * 4.022e9 / 4, 1e-3)
    assert sampling.parts["sampling copy"] == pytest.approx(2 * 4.022e9 / 2, 1e-3)
    assert result.peak(sampling) == sum(sampling.parts.values()) and "cache" not in update.parts
    assert "in each of 2 sampler replica(s)" in "\n".join(plan_text.lines(result, "x"))


def test_the_estimate_is_the_bytes_or_the_flops_over_the_chips_rates(planned):
    flags = ["rollout.tasks=1", "rollout.group_size=2", "rollout.max_tokens=1024", "optimizer.minibatches=1"]
    result = planned([*LORA, *flags], chips=1, capacity=64 * GIB)
    parts, cache = timing.estimate(result), 147_456 * sum(range(1, 1025))
    assert parts["sampling"].seconds == pytest.approx((1024 * 2 * 4.088e9 + 2 * cache) / 1e12, 1e-3)
    assert parts["update"].seconds == 2 * 3 * timing.forward_flops(result.student.architecture, 1024) / 1e14


def test_a_choosers_executor_and_teacher_are_counted(planned):
    models = ["decision.executor=Qwen/Qwen3-8B", "decision.teacher=Qwen/Qwen3-8B"]
    result = planned(["method=decision_sft", "mesh.tensor=2", *models], capacity=32 * GIB)
    assert result.held["executor"] == result.held["option teacher"] == pytest.approx(2 * 8.191e9 / 8, 1e-3)
    assert "executor's sampling" in [phase.name for phase in result.phases]


class Taught(agent_rl.Method):
    snapshots, has_teacher = ("teacher",), True

    def label(self, groups, step):
        return self.run.teach(self.run.model("teacher"), agent_rl.make_batch(groups))

    def loss(self, tokens):
        return 2 * tokens.divergence


@pytest.mark.slow
def test_a_users_method_is_planned_with_its_snapshot_and_its_exact_divergence(tmp_path):
    flags = [
        *small_flags(tmp_path),
        f"method={__name__}:Taught",
        "mesh.tensor=1",
        "optimizer.pack_tokens=512",
    ]
    chips = topology.Slice(Chip(GIB, 1e14, 1e12, "cpu"), GIB, *[jax.devices()[:1]] * 2)
    result = plan.make_plan(presets.resolve("sokoban_qwen3_4b", flags), chips, lambda _: None)
    assert "teacher snapshot" in result.held
    assert result.phases[-1].parts["teacher's states"] and result.phases[-1].parts[plan.WORKING]


def test_the_compilers_refusal_gives_the_working_memory():
    def refuse():
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: E1000: CompileTimeHbmOom: Ran out of memory on HBM, the total memory "
            "required for HLO temporaries (16.50G) exceeds available HBM (15.75G)."
        )

    assert plan._compile(types.SimpleNamespace(compile=lambda _: refuse()), 10 * GIB) == (6.5 * GIB, "")


def test_a_run_takes_the_cache_that_the_plan_prints(planned, tmp_path, monkeypatch):
    flags, capacity = small_flags(tmp_path), 40 * 2**20
    flags.append("rollout.concurrency=512")
    monkeypatch.setattr(memory, "_STEP", 2**20)
    result = planned(flags, chips=4, capacity=capacity)
    config, arch, mesh = result.config, result.student.architecture, result.student.mesh

    gc.collect()
    limit = capacity + memory.array_bytes(mesh.devices.flat[0])  # What other tests left does not count.
    monkeypatch.setattr(memory, "capacity", lambda device: limit)
    model = Model(arch, {"params": init_params(arch, jax.random.key(0), mesh)}, mesh, "bfloat16", tmp_path)
    state = begin(dataclasses.replace(model, changing=("params",)), adamw(config.optimizer))
    sampler = make_engine(state.model, [0], config.rollout)
    with sampler.using(model.variables):
        assert 512 < sampler.cache_tokens == result.sampler.cache_tokens < 256 * 512


def test_flops_count_the_pairs_that_each_window_lets_through():
    arch = Architecture(8, 4, 4, 2, heads=2, kv_heads=1, head_dim=2, context=64, windows=(NO_WINDOW, 3))
    pairs = sum(q - k < window for window in arch.windows for q in range(10) for k in range(q + 1))
    assert timing.forward_flops(arch, 10) == speed.flops(arch, 10, 10) + pairs * 2 * 2 * 2 * 2


@pytest.mark.parametrize(
    ("name", "cause"), [("", "Name a"), ("v5e", "no topology"), ("v9:2x2", "Unknown chip")]
)
def test_a_bad_topology_is_refused(capsys, name, cause):
    assert main(["plan", "--config=sokoban_qwen3_4b", f"--topology={name}"]) == 2
    assert cause in capsys.readouterr().err


def test_the_presets_differ_only_in_their_environment_and_its_needs():
    sokoban, appworld = (presets.resolve(f"{name}_qwen3_4b") for name in ("sokoban", "appworld"))
    assert (appworld.env.name, appworld.env.kwargs, appworld.rollout.max_turns) == ("appworld", {}, 40)
    assert (
        dataclasses.replace(appworld, env=sokoban.env, rollout=sokoban.rollout, eval=sokoban.eval) == sokoban
    )


_PLAN_AND_KEEP_HLO = """
import json, sys
from agent_rl.commands import main
from agent_rl.planning import plan

def keeping(*arguments, make=plan.make_plan):
    result = make(*arguments)
    json.dump({k: v for phase in result.phases for k, v in phase.hlo.items()}, open(sys.argv[1], "w"))
    return result

plan.make_plan = keeping
sys.exit(main(sys.argv[2:]))
"""


def compiled(python, tmp_path, *flags):
    """What the command prints, and its programs. It runs without a network where that can be arranged."""
    isolated = ["unshare", "-n"] * (subprocess.run("unshare -n true", shell=True).returncode == 0)
    command = ["plan", "--config=sokoban_qwen3_4b", *small_flags(tmp_path), *flags]
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("XLA_", "JAX_"))}
    done = subprocess.run(
        [*isolated, python, "-c", _PLAN_AND_KEEP_HLO, tmp_path / "hlo.json", *command],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, json.loads((tmp_path / "hlo.json").read_text())


@pytest.mark.slow
def test_a_small_model_compiles_for_gpus_with_the_samplers_kernel(tmp_path):
    pytest.importorskip("jax_cuda13_plugin", reason="it needs the extra plan-gpu: make test-gpu-compiler")
    text, hlo = compiled(sys.executable, tmp_path, "--topology=h100:2", "--config.method=grpo")
    assert "It fits" in text and "cudnn attention" in text and "stood in" in text and "Estimated time" in text
    assert all(re.search("triton|mosaic_gpu", hlo[program]) for program in ("prefill", "decode"))
    assert 0 < largest_exchange(hlo["decode"]) < 512 * 128


@pytest.mark.slow
def test_a_small_model_compiles_for_a_pod_with_splash_and_decodes_without_moving_weights(tmp_path):
    python = os.environ.get("AGENT_RL_TPU_PYTHON") or (importlib.util.find_spec("libtpu") and sys.executable)
    if not python:
        pytest.skip("install the tpu extra, or set AGENT_RL_TPU_PYTHON to a Python that has it")
    text, hlo = compiled(python, tmp_path, "--topology=v5e:4x4")
    assert "It fits" in text and "splash attention" in text and "Episodes at once: 32 of 512 tokens" in text
    assert set(hlo) == {"prefill", "decode", "score", "accumulate", "apply"}
    assert all(f"splash_mha_{part}" in hlo["accumulate"] for part in ("fwd", "dq", "dkv"))
    smallest_shard = 512 * 128  # Of one layer's key projection, on a sampler's chip.
    assert 0 < largest_exchange(hlo["decode"]) < smallest_shard <= largest_exchange(hlo["accumulate"])
    assert "f32[2,1,512,512]" in hlo["accumulate"]  # Each layer's input, with half of the tokens.
    assert all("tpu_custom_call" in hlo[program] for program in ("prefill", "decode"))


def largest_exchange(hlo):
    """The most numbers in an array that a collective returns."""
    collective = (
        r" = (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
    )
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(re.findall(collective, hlo)))
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)
