"""A whole run on a model that has DeltaNet, experts and a vision tower."""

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


@pytest.mark.slow
def test_a_run_replays_its_routes_and_exports_without_the_original(tmp_path, monkeypatch):
    base, run, out = tmp_path / "base", tmp_path / "run", tmp_path / "out"
    size = train_tokenizer(["train 1 again hello"], 384, base)
    write_checkpoint(
        base, "qwen3_5_moe", text_config=WRAPPED["qwen3_5_moe"]["text_config"] | {"vocab_size": size}
    )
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
