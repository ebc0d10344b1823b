"""What a step leaves uncomputed, and how it accounts for the rest."""

import os
import subprocess
import sys

import numpy as np
import pytest

import agent_rl
from agent_rl import Step
from agent_rl.learning import packing, programs, speed, update
from agent_rl.runs.run import hinted_pack_tokens
from tests import small
from tests.training.trees import ARCH


class HalfFlat(small.Letters):
    def reset(self, task):
        self.flat = task.id == "train0"
        return super().reset(task)

    def step(self, action):
        return Step(done=True, reward=1.0) if self.flat else super().step(action)


def test_an_episode_without_gradient_gets_no_backward_pass(tmp_path, monkeypatch):
    passed, gradient = [], update.gradient

    def spy(model, batch, indices, *rest):
        passed.extend(batch.episodes[index].task.id for index in indices)
        return gradient(model, batch, indices, *rest)

    monkeypatch.setattr(update, "gradient", spy)
    agent_rl.train(small.config(method="grpo", steps=1, env__shuffle=False), tmp_path, HalfFlat)
    assert passed == ["train1"] * 4 and small.rows(tmp_path)[0]["episodes"] == 8


def test_the_teachers_pass_computes_its_hint_and_prompt_once_for_a_group(tmp_path, monkeypatch):
    calls, pack = [], packing.pack

    def spy(segments, *arguments):
        packs = list(pack(segments, *arguments))
        calls.append((segments, sum(packed.tokens for packed in packs)))
        return packs

    monkeypatch.setattr(packing, "pack", spy)
    monkeypatch.setattr(programs, "accumulate", lambda *_, **__: sys.exit())
    config = small.config(method="opsd", rollout__tasks=1, optimizer__pack_tokens=512)
    with pytest.raises(SystemExit):
        agent_rl.train(config, tmp_path)
    (hinted, computed), (plain, _) = calls
    opening = hinted[0].actions[0]
    assert opening > plain[0].actions[0] and len(hinted) == 4
    assert computed <= opening + sum(len(segment.ids) - opening for segment in hinted)


@pytest.mark.parametrize("hint", [1, 70, 150])
def test_a_group_that_fills_a_pack_is_one_pack_for_its_teacher_too(hint):
    config = small.config(optimizer__pack_tokens=256, teacher__max_hint_tokens=hint)

    def packs(opening, pack_tokens):
        siblings = [np.array([0] * opening + [sibling] * 57, np.int32) for sibling in range(1, 5)]
        segments = [packing.Segment(ids, np.array([len(ids) - 1]), n) for n, ids in enumerate(siblings)]
        return len(list(packing.pack(segments, 1, pack_tokens)))

    assert packs(32, 256) == 1 and packs(32 + hint, 256) > 1
    assert packs(32 + hint, hinted_pack_tokens(config, hint)) == 1


def test_useful_tokens_and_arithmetic_by_hand():
    meter = speed.Meter()
    meter.count(ARCH, tokens=30, targets=5, slots=40)
    meter.count(ARCH, tokens=10, targets=2, passes=3, slots=20)
    layer = 16 * 16 + 2 * 16 * 8 + 16 * 16 + 3 * 16 * 24
    assert meter.flops == 2 * (2 * layer * 60 + 16 * 48 * 11)
    assert meter.row(100, "float32")["time/useful_tokens"] == 0.6


@pytest.mark.slow
def test_a_second_start_compiles_nothing(tmp_path):
    env = {key: value for key, value in os.environ.items() if "_CACHE_" not in key}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-m", "agent_rl", "train", f"--config={small.config_file(tmp_path)}"]
    programs = []
    for name in ("first", "second"):
        subprocess.run([*command, f"--workdir={tmp_path / name}"], env=env, check=True, capture_output=True)
        programs.append({path.name for path in (tmp_path / "agent_rl" / "jax").iterdir()})
    assert programs[0] == programs[1]
    assert all(any(name in file for file in programs[0]) for name in ("prefill", "decode", "accumulate"))
