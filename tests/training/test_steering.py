import json
import shlex
import shutil

import numpy as np
import pytest

import agent_rl
from agent_rl import UsageError, presets
from agent_rl.commands import main
from agent_rl.data import storage
from agent_rl.runs import study
from agent_rl.runs.display import Display
from agent_rl.runs.store import folder, forks, steering
from agent_rl.runs.store.checkpoints import CheckpointId, Checkpoints
from tests import small

SETTINGS = {
    "method": "grpo",
    "steps": 3,
    "warm_start__steps": 1,
    "eval__every": 1,
    "eval__max_validation_tasks": 2,
    "eval__max_test_tasks": 2,
    "eval__temperatures": [0.0],
    "records__checkpoint_every": 1,
    "records__keep_checkpoints": 3,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("steering") / "run"
    agent_rl.train(small.config(**SETTINGS), path)
    return path


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my run")


def train(workdir, *flags):
    return main(["train", f"--workdir={workdir}", *flags])


def header(path):
    return json.loads((path / "config.json").read_text())


def state(path, step):
    return Checkpoints(storage.absolute(path)).state(CheckpointId("grpo", step))


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_a_change_is_used_printed_stored_and_reported(run, capsys):
    assert train(run, "--config.steps=4", "--config.optimizer.learning_rate=1e-4") == 0
    assert "learning_rate from 0.001 to 0.0001 after step 3 of grpo" in capsys.readouterr().out
    assert [row["learning_rate"] for row in small.rows(run)[-2:]] == [1e-3, 1e-4]
    assert train(run) == 0 and "Changed" not in capsys.readouterr().out
    changes, page = header(run)["changes"], (run / "report.html").read_text()
    assert changes[1:] == [
        {"stage": "grpo", "step": 3, "key": "optimizer.learning_rate", "old": 1e-3, "new": 1e-4}
    ]
    assert "from 0.001 to 0.0001 after step 3 of grpo</li>" in page and 'class="axis change"' in page
    assert steering.undone(folder.read_config(run), changes) == small.config(**SETTINGS)


def test_other_numbers_of_tasks_are_tested_again_and_old_scores_do_not_compete(run):
    Checkpoints(storage.absolute(run)).replace_best(CheckpointId("grpo", 3), {"step": 2, "score": [9.0]})
    assert train(run, "--config.eval.max_test_tasks=3", "--config.eval.max_validation_tasks=1") == 0
    tests = [row for row in small.rows(run, "evals.jsonl") if row["split"] == "test"]
    assert [(row["step"], row["tasks"]) for row in tests] == [(0, 2), (1, 2), (2, 3)]
    assert train(run, "--config.steps=4") == 0 and state(run, 4)["best"]["step"] == 4
    assert train(run, "--config.eval.max_validation_tasks=0") == 0 and state(run, 4)["best"] is None


def test_changed_tasks_are_refused_along_with_a_new_limit(run, monkeypatch, capsys):
    tasks = small.Letters.tasks
    monkeypatch.setattr(small.Letters, "tasks", lambda self, split: tasks(self, split)[split == "test" :])
    assert train(run, "--config.eval.max_test_tasks=3") == 2
    assert "tasks have changed" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--config.seed=1", "--config.grpo.kl=0.1"])
def test_a_refusal_names_the_command_that_starts_from_these_weights(run, flag, capsys):
    before = header(run)
    assert train(run, flag) == 2 and header(run) == before
    command = shlex.split(capsys.readouterr().err.partition("from its weights: agent-rl ")[2])
    assert flag in command and main([*command, "--config.steps=1"]) == 0
    new = run.with_name("my run-2")
    assert header(new)["config"]["model"]["name"] == str(run) and len(small.rows(new)) == 1


@pytest.mark.parametrize("step", ["warm_start", "2"])
def test_a_fork_ends_like_its_source_and_leaves_it_alone(original, tmp_path, step, capsys):
    before, flags = contents(original), [f"--fork={original}", f"--step={step}"]
    assert train(tmp_path, *flags) == 0
    assert state(tmp_path, 3) == state(original, 3)
    weights = (agent_rl.load_model(path, step="last").variables for path in (tmp_path, original))
    np.testing.assert_array_equal(*map(small.flat, weights))
    assert all(small.rows(tmp_path, log) == small.rows(original, log) for log in folder.LOGS)
    assert train(tmp_path, *flags, "--config.eval.max_validation_tasks=1") == 0
    assert "Resuming from step 3" in capsys.readouterr().out and contents(original) == before
    assert (tmp_path / "checkpoints/warm_start-000001/state.json").stat().st_nlink > 1


def test_a_fork_that_is_refused_leaves_nothing(original, run, tmp_path):
    for flag in ("--step=9", "--config.seed=1", "--config=tiny", "--config.grpo.kl=1"):
        assert train(tmp_path / "new", f"--fork={original}", flag) == 2
    assert train(tmp_path / "new") == 2 and not (tmp_path / "new").exists()
    before = contents(run)
    assert train(run, f"--fork={original}") == 2 and contents(run) == before


def test_a_study_refuses_other_settings(original, tmp_path):
    shutil.copytree(original, tmp_path / "arm/seed_0")
    config = presets.resolve(small.config(**SETTINGS), ["eval.every=2"])
    with pytest.raises(UsageError, match=r"eval\.every was 1 and is now 2\. A study cannot mix"):
        study.train_arm("arm", config, storage.absolute(tmp_path), Display())


def test_other_recorded_data_is_noticed_unless_the_run_has_no_digest(tmp_path, capsys):
    def write(reply):
        messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": reply}]
        data.write_text(json.dumps({"messages": messages}) + "\n")

    data, run = tmp_path / "data.jsonl", tmp_path / "run"
    write("hello")
    assert train(run, f"--config={small.config_file(tmp_path, method='sft', steps=0, sft__data=data)}") == 0
    assert train(run) == 0
    write("other")
    assert train(run) == 2 and "contents of sft.data have changed" in capsys.readouterr().err
    (run / "config.json").write_text(json.dumps({k: v for k, v in header(run).items() if k != "data"}))
    assert train(run) == 0


def test_a_flag_outweighs_what_the_preset_had_in_version_1(tmp_path):
    old, new = (small.config(optimizer__learning_rate=rate) for rate in (2e-5, 1e-5))
    values = json.loads(presets.load_config(old).to_json())
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, "config": values}))
    assert folder.as_begun(new, tmp_path) == old
    assert folder.as_begun(new, tmp_path, ["optimizer.learning_rate"]) == new


@pytest.mark.parametrize(("step", "rounds"), [(2, 1), (3, 2)])
def test_a_fork_has_no_round_of_decisions_from_later_weights(tmp_path, step, rounds):
    source, config = (
        tmp_path / "run",
        small.config(method="decision_sft", decision__round_steps=2, decision__threshold=0),
    )
    (source / "decisions").mkdir(parents=True)
    for number in (1, 2):
        (source / f"decisions/train-{number}.jsonl").touch()
    values = json.loads(presets.load_config(config).to_json())
    (source / "config.json").write_text(json.dumps({"format_version": 2, "config": values}))
    forks.branch(
        storage.absolute(source), CheckpointId("decision_sft", step), storage.absolute(tmp_path / "new"), {}
    )
    assert len(list(tmp_path.glob("new/decisions/*"))) == rounds
