"""The speed benchmark's bookkeeping. Its timings are no test's business."""

import json
import subprocess
import sys

import pytest

from agent_rl import UsageError
from benchmarks.speed import __main__ as bench
from benchmarks.speed import shapes
from benchmarks.speed.processes import ROOT, Steps
from benchmarks.speed.workload import Workload


def steps(*times, memory=1e9, tokens=16384):
    common = {"memory": memory, "tokens": tokens, "sampled": 3072}
    return Steps([{"rollout": rollout, "update": update, **common} for rollout, update in times])


def test_ratios_are_of_medians_without_the_first_step_against_the_faster_peer():
    timed = {
        bench.OURS: steps((99, 99), (1, 2), (2, 4), (9, 9)),
        bench.SKILL_SD: steps((99, 99), (2, 5.5)),
        bench.TRL: steps((1, 1), (20, 10), memory=3e9),
        bench.TUNIX: steps((1, 1), (40, 6)),
        bench.CACHE: steps((1, None), (5, None)),
    }
    assert bench.ratios(timed) == {
        "rollout_ratio": 10,
        "update_ratio": 1.5,
        "step_ratio": 5,
        "memory_ratio": 3,
        "kept_cache_ratio": 2.5,
        "skill_sd_overhead": 0.25,
        "peer": "TRL",
    }


def test_unequal_token_counts_stop_the_benchmark():
    bench.check_tokens(Workload(), {bench.TRL: steps((1, 1))})
    with pytest.raises(SystemExit, match="TRL had .16383"):
        bench.check_tokens(Workload(), {bench.TRL: steps((1, 1), tokens=16383)})


@pytest.mark.slow
def test_the_real_loop_plays_exactly_the_workloads_tokens():
    try:
        shapes.write_model()
    except UsageError as error:
        pytest.skip(str(error))
    work = Workload(
        str(shapes.MODEL), tasks=1, group_size=2, turns=2, prompt=24, reply=2, observation=14, repeats=1
    )
    command = [sys.executable, "-m", "benchmarks.speed", *work.flags(), "--beside"]
    done = subprocess.run(
        ["env", "JAX_NUM_CPU_DEVICES=1", *command], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "2 episodes of 42 tokens" in done.stdout
    assert json.loads(done.stdout.splitlines()[-1])["step_ratio"] is None


@pytest.mark.slow
def test_the_accelerators_benchmark_runs_at_a_small_size(tmp_path):
    command = [sys.executable, "-m", "benchmarks.accelerator", "--models=small", f"--out={tmp_path}/out.json"]
    done = subprocess.run(
        ["env", "JAX_NUM_CPU_DEVICES=1", *command], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert results["small check: one step"]["verdict"] == "PASS"
    assert (results["small prefill"]["tokens"], results["small update"]["tokens"]) == (4 * 256, 4 * 512)
    assert results["small decoding"]["share_of_bandwidth"] > 0 < results["small update"]["share_of_flops"]
