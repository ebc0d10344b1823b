"""Whole runs on models that have DeltaNet, experts, shared keys and a vision tower."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

import agent_rl
from agent_rl.chat import train_tokenizer
from agent_rl.commands import main
from agent_rl.learning import packing
from tests import small
from tests.checkpoints import WRAPPED, reference_logprobs, write_checkpoint
from tests.model.helpers import IDS, assert_close
from tests.training import pod


def written(folder, family):
    size = train_tokenizer(["train 1 again hello"], 384, folder)
    if family in WRAPPED:
        return write_checkpoint(
            folder, family, text_config=WRAPPED[family]["text_config"] | {"vocab_size": size}
        )
    return write_checkpoint(folder, family, vocab_size=size, vocab_size_per_layer_input=size)


@pytest.mark.slow
def test_a_run_replays_its_routes_and_exports_without_the_original(tmp_path, monkeypatch):
    base, run, out = written(tmp_path / "base", "qwen3_5_moe"), tmp_path / "run", tmp_path / "out"
    routed, pack = [], packing.pack

    def watched(segments, *arguments):
        routed.extend(segment.routes is not None for segment in segments)
        return pack(segments, *arguments)

    monkeypatch.setattr(packing, "pack", watched)
    agent_rl.train(small.config(method="grpo", model__name=str(base), model__lora_rank=2), run)
    assert routed and all(routed)
    for row in small.rows(run):
        assert row["sampler_gap"] < 1e-4 and row["grad_norm"] > 0 and 1 < row["experts/busiest"] <= 3

    before, original = reference_logprobs(base, IDS), safetensors.numpy.load_file(base / "model.safetensors")
    shutil.rmtree(base)
    assert not main(["export", f"--workdir={run}", f"--out={out}", "--step=last"])
    exported = safetensors.numpy.load_file(out / "model.safetensors")
    vision = [name for name in original if ".visual." in name]
    assert vision and all(np.array_equal(exported[name], original[name]) for name in vision)
    trained = agent_rl.token_logprobs(agent_rl.load_model(run, step="last"), IDS)
    assert_close(reference_logprobs(out, IDS), trained)
    assert np.abs(trained - before).max() > 1e-2


@pytest.mark.slow
def test_gemma_4_passes_the_check_with_an_exact_teacher(tmp_path, capsys):
    settings = {"method": "opsd", "teacher__term": "exact_forward_kl", "optimizer__pack_tokens": 128}
    config = small.config_file(
        tmp_path, model__name=str(written(tmp_path / "base", "gemma4_text")), **settings
    )
    assert not main(["train", f"--config={config}", "--check"])
    assert "PASS  sampler and trainer" in capsys.readouterr().out


@pytest.mark.slow
def test_two_hosts_warm_start_and_distil_a_hybrid_mixture(tmp_path):
    settings = {"model__name": str(written(tmp_path / "base", "qwen3_5_moe")), "warm_start__steps": 1}
    config = small.config_file(tmp_path, **settings, optimizer__moments="bfloat16")
    ended = pod.train(config, tmp_path / "run", {}, {})
    assert [host.status for host in ended] == [0, 0], ended
    rows = small.rows(tmp_path / "run")
    assert all(row["grad_norm"] > 0 for row in rows) and len(rows) == 3
    assert rows[-1]["sampler_gap"] < 1e-4 and rows[-1]["skill_share"] == 1
