import numpy as np
import pytest

from agent_rl.commands import main
from agent_rl.runs import check
from agent_rl.runs.store.checkpoints import Checkpoints
from agent_rl.sampling import Engine, Sample
from tests import small

MESH = {"mesh__fsdp": 4, "mesh__tensor": 2}


def verdicts(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if line[:4] in ("PASS", "FAIL", "SKIP")]
    return {line[6:].partition(":")[0]: line[:4] for line in lines}


@pytest.mark.slow
def test_a_sound_setup_passes_and_leaves_the_folder_as_it_was(tmp_path, capsys):
    workdir = tmp_path / "run"
    workdir.mkdir()
    (workdir / "notes.txt").write_text("mine")
    config = small.config_file(tmp_path, **MESH)
    assert main(["train", f"--config={config}", f"--workdir={workdir}", "--check"]) == 0
    assert verdicts(capsys) == {
        "small updates": "SKIP",
        "one step": "PASS",
        "fused and plain attention": "SKIP",
        "sampler and trainer": "PASS",
        "save and restore": "PASS",
        "the longest episode": "PASS",
    }
    assert [path.name for path in workdir.iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_each_fault_fails_its_own_verdict(tmp_path, capsys, monkeypatch):
    complete, restore = Engine._complete, Checkpoints.restore

    def biased(*arguments):
        sample = complete(*arguments)
        return sample and Sample(sample.ids, [value - 0.01 for value in sample.logprobs], sample.truncated)

    def altered(*arguments):
        state = restore(*arguments)
        if "trainable" in state:
            state["trainable"]["params"]["final_norm"] *= np.float32(1.001)
        return state

    monkeypatch.setattr(Engine, "_complete", biased)
    monkeypatch.setattr(Checkpoints, "restore", altered)
    assert main(["train", f"--config={small.config_file(tmp_path, **MESH)}", "--check"]) == 1
    failed = {name for name, verdict in verdicts(capsys).items() if verdict == "FAIL"}
    assert failed == {"sampler and trainer", "save and restore"}


@pytest.mark.parametrize("method", ["sft", "grpo", "opsd", "skill_sd"])
def test_the_trial_keeps_what_decides_the_memory_and_always_samples(method):
    config = small.config(method=method, rollout__tasks=16, optimizer__minibatches=32, **MESH)
    short = check._shortened(config)
    assert (short.model, short.mesh, short.rollout.max_tokens) == (config.model, config.mesh, 128)
    assert short.method != "sft" and short.rollout.tasks * short.rollout.group_size == 4
