import json
import pathlib

import jax
import numpy as np
import pytest

from agent_rl.commands import main
from agent_rl.runs import models, studies, study
from agent_rl.runs.training import train
from tests import small

BASE = {
    "warm_start__steps": 2,
    "eval__max_test_tasks": 3,
    "eval__max_validation_tasks": 2,
    "sft__skill_share": 0.5,
}
ARMS = {"lambda_0": {"teacher.weight": 0}, "other": {"grpo.objective": "cispo", "rollout.tasks": 3}}


def study_file(folder, **values):
    small.config_file(folder, **BASE)
    path = folder / "study.py"
    values = {"base": "small.json", "arms": ARMS, "seeds": [0], "baseline": "lambda_0"} | values
    path.write_text(f"def get_config():\n    return {values!r}\n")
    return str(path)


@pytest.fixture
def trained(monkeypatch):
    """The folders that the study trains in, in order."""
    folders = []
    monkeypatch.setattr(study, "train", lambda config, path: (folders.append(path), train(config, path)))
    return folders


@pytest.mark.slow
def test_a_shared_arm_equals_a_run_alone_and_the_study_resumes(tmp_path, trained, capsys, monkeypatch):
    workdir = tmp_path / "study"
    command = ["compare", f"--config={study_file(tmp_path)}", f"--workdir={workdir}"]
    with monkeypatch.context() as patch:
        patch.setattr(study.storage, "write_document", interrupting(study.storage.write_document, "other"))
        assert main(command) == 130
    assert main(command) == 0
    assert [path.parent.name for path in trained] == [".shared", "lambda_0", "other"]
    assert "Minus lambda_0" in capsys.readouterr().out
    assert json.loads((workdir / "comparison.json").read_text())["baseline"] == "lambda_0"
    assert "other" in (workdir / "report.html").read_text()

    alone, arm = tmp_path / "alone", workdir / "other" / "seed_0"
    train(small.config(**BASE, grpo__objective="cispo", rollout__tasks=3), alone)
    for name in ("metrics.jsonl", "evals.jsonl", "config.json", "targets.json"):
        read = small.rows if name.endswith("l") else lambda folder, name: (folder / name).read_text()
        assert read(arm, name) == read(alone, name)
    np.testing.assert_array_equal(
        *(small.flat(models.load_model(run, step="last").variables) for run in (arm, alone))
    )

    trained.clear()
    arrays = len(jax.live_arrays())
    assert main(command) == 0
    assert not trained
    assert main([*command, "--config.steps=3"]) == 0
    assert [small.rows(path)[-1]["step"] for path in trained] == [3, 3]
    assert len(jax.live_arrays()) <= arrays
    assert main([*command, "--config.optimizer.learning_rate=0.5"]) == 2
    assert "optimizer.learning_rate was" in capsys.readouterr().err


def interrupting(write, arm):
    def write_document(path, *rest):
        if arm in pathlib.Path(path).parts:
            raise KeyboardInterrupt
        write(path, *rest)

    return write_document


@pytest.mark.slow
def test_a_study_goes_seed_by_seed(tmp_path, trained):
    path = study_file(tmp_path, seeds=[7])
    flags = ["--seeds=4,1", "--config.steps=0", "--config.warm_start.steps=0"]
    assert main(["compare", f"--config={path}", f"--workdir={tmp_path / 'study'}", *flags]) == 0
    arms = ["/".join(path.parts[-2:]) for path in trained if path.parent.name != ".shared"]
    assert arms == ["lambda_0/seed_4", "other/seed_4", "lambda_0/seed_1", "other/seed_1"]
    assert len(trained) == 6


@pytest.mark.parametrize(
    ("change", "shared"),
    [
        ({"method": "grpo", "steps": 9, "optimizer__learning_rate": 0.5}, True),
        ({"method": "opd", "teacher__model": "big"}, True),
        ({"method": "sft"}, True),
        ({"teacher__acts": True}, True),
        ({"seed": 1}, False),
        ({"skills__per": "task"}, False),
        ({"optimizer__b1": 0.5}, False),
        ({"rollout__max_turns": 2}, False),
        ({"warm_start__learning_rate": 0.5}, False),
    ],
)
def test_what_is_shared(change, shared):
    configs = small.config(**BASE), small.config(**BASE | change)
    assert (study.shared_config(configs[0]) == study.shared_config(configs[1])) == shared


def test_an_arms_keys_come_after_the_flags():
    runs = studies.resolve("quickstart", "out", ["--config.method=opsd"]).runs
    assert {arm: config.method for arm, config in runs[2].items()} == {"grpo": "opsd", "skill_sd": "skill_sd"}
    assert all(studies.resolve(name, "out").runs for name in studies.study_files())


def later(changes):
    return {"arms": {"lambda_0": {}, "later": changes}}


def test_an_arm_names_an_earlier_arms_run_of_its_own_seed(tmp_path):
    changes = {
        "method": "opd",
        "teacher.model": "@lambda_0",
        "skills.file": "@lambda_0/skills.json",
        "decision.mistakes": ["@lambda_0", "kept"],
        "rollout.stop": ["@lambda_0"],
    }
    resolved = studies.resolve(study_file(tmp_path, **later(changes)), f"{tmp_path}/", seeds=[3, 5])
    study._check_arms(resolved, study.storage.absolute(tmp_path))
    config, run = resolved.runs[5]["later"], f"{tmp_path}/lambda_0/seed_5"
    assert (config.teacher.model, config.skills.file) == (run, f"{run}/skills.json")
    assert (config.decision.mistakes, config.rollout.stop) == ((run, "kept"), ("@lambda_0",))


@pytest.mark.parametrize(
    ("values", "flags", "message"),
    [
        ({"arms": {"a": {"teacher.wieght": 0}}, "baseline": "a"}, [], "In the arm a"),
        ({"arms": {"../a": {}}}, [], "names a folder"),
        ({"arms": ["a"]}, [], "map names to changes"),
        ({"baseline": "lambda0"}, [], "lambda_0"),
        ({"seeds": [1, 1]}, [], "different whole numbers"),
        ({"seeds": 3}, [], "different whole numbers"),
        ({"seed": [3]}, [], "seeds"),
        (later({"method": "opd", "teacher.model": "./absent"}), [], "In the arm later: './absent' is not"),
        (later({"model.name": "./absent"}), [], "In the arm later: './absent' is not"),
        (later({"skills.file": "absent.json"}), [], "In the arm later: There is no skills file"),
        ({}, ["--config.seed=3"], "Use --seeds"),
        ({}, ["--seeds=0,one"], "different whole numbers"),
        (later({"model.name": "@later"}), [], "@later must name an arm that comes before"),
        ({}, ["--config.eval.max_test_tasks=0"], "no test"),
        ({}, ["--config=tiny"], "quickstart"),
        ({}, ["--config=configs/tiny.py"], "is no study"),
    ],
)
def test_a_bad_study_is_refused_before_anything_runs(tmp_path, capsys, values, flags, message):
    workdir = tmp_path / "study"
    assert (
        main(["compare", f"--config={study_file(tmp_path, **values)}", f"--workdir={workdir}", *flags]) == 2
    )
    assert message in capsys.readouterr().err
    assert not workdir.exists()


@pytest.mark.slow
def test_a_study_leaves_the_warm_start_out_if_there_is_no_expert(tmp_path, capsys):
    path = study_file(tmp_path, arms={"lambda_0": {"teacher.weight": 0}})
    flags = ["--config.env.name=tests.training.test_run:Untaught", "--config.steps=1"]
    assert main(["compare", f"--config={path}", f"--workdir={tmp_path / 'study'}", *flags]) == 0
    assert "The warm start is left out" in capsys.readouterr().out
    evals = small.rows(tmp_path / "study/lambda_0/seed_0", "evals.jsonl")
    assert {row["stage"] for row in evals} == {"base", "skill_sd"}


@pytest.mark.slow
def test_a_pretrained_model_is_tested_once_for_cold_and_warm_arms(tmp_path, trained, capsys):
    start = tmp_path / "start"
    train(small.config(**BASE, steps=0), start)
    path = study_file(tmp_path, arms={"warm": {}, "cold": {"warm_start.steps": 0}}, baseline="warm")
    capsys.readouterr()
    flags = [f"--config.model.name={start}", "--config.steps=1"]
    assert main(["compare", f"--config={path}", f"--workdir={tmp_path / 'study'}", *flags]) == 0
    assert capsys.readouterr().out.count("Testing the base model") == 1
    assert [path.parent.name for path in trained] == [".shared", ".shared", "warm", "cold"]

    alone, arm = tmp_path / "alone", tmp_path / "study" / "warm" / "seed_0"
    train(small.config(**BASE, model__name=str(start), steps=1), alone)
    for name in ("metrics.jsonl", "evals.jsonl"):
        assert small.rows(arm, name) == small.rows(alone, name)
