"""A folder that a preset began in the released version takes the same command now.

`presets.json` has that version's defaults, and what each preset and each study's arms changed in them.
"""

import contextlib
import json
import pathlib

import pytest

import agent_rl
from agent_rl import presets
from agent_rl.runs import studies
from agent_rl.runs.setup import START
from agent_rl.runs.store.boards import wandb_id
from agent_rl.runs.store.folder import RunFolder, as_begun, read_config
from tests import small

RELEASED = json.loads((pathlib.Path(__file__).parent / "presets.json").read_text())


def released_folder(path, changes):
    path.mkdir(exist_ok=True)
    header = {"format_version": 1, "config": RELEASED["defaults"] | changes, "tasks": "digest"}
    (path / "config.json").write_text(json.dumps(header))
    (path / "metrics.jsonl").touch()
    return presets.resolve(header["config"])


@pytest.mark.parametrize("name", RELEASED["presets"])
def test_a_preset_resumes_its_run_with_the_values_that_it_began_with(name, tmp_path):
    old = released_folder(tmp_path, RELEASED["presets"][name])
    now = presets.resolve(name)
    assert now.steps >= old.steps
    for _ in range(2):  # The first time upgrades the folder.
        with contextlib.closing(RunFolder(tmp_path, now)) as folder:
            folder.begin("digest", "float32", START)
        expected = presets.resolve(old, [f"steps={now.steps}", "eval.task_seed=none"])  # It keeps its tasks.
        assert folder.config == read_config(folder.path) == expected


@pytest.mark.parametrize("name", RELEASED["studies"])
def test_a_study_has_the_arms_that_it_had(name):
    arms = next(iter(studies.resolve(name, "/study").runs.values()))
    for arm, changes in RELEASED["studies"][name].items():
        assert arms[arm] == presets.resolve(RELEASED["defaults"] | changes)


@pytest.mark.parametrize("name", ["tiny", "sokoban_tiny", "quickstart"])
def test_a_studys_later_seeds_and_arms_get_the_values_that_it_began_with(name, tmp_path):
    (tmp_path / "first").mkdir()
    old = released_folder(tmp_path / "first/seed_0", RELEASED["presets"][name])
    arms = {"first": {}, "second": {"grpo.kl": 0.1}, "third": {"method": "route_labels"}}
    (file := tmp_path / "study.json").write_text(json.dumps({"base": name, "arms": arms}))
    later = studies.resolve(str(file), str(tmp_path), [f"steps={old.steps}"]).runs[1]
    for arm, own in arms.items():
        changes = ["seed=1", "eval.task_seed=none", *(f"{key}={value}" for key, value in own.items())]
        assert later[arm] == presets.resolve(old, changes)


def test_a_run_keeps_its_id_in_weights_and_biases():
    assert wandb_id("/run", presets.resolve(RELEASED["defaults"] | RELEASED["presets"]["tiny"])) == (
        "2630a8cd75917372"
    )


def test_only_a_run_of_version_1_keeps_its_values_and_it_says_so(tmp_path, capsys):
    old, new = (small.config(method="grpo", steps=0, optimizer__learning_rate=rate) for rate in (2e-5, 1e-5))
    agent_rl.train(old, tmp_path)
    assert as_begun(new, tmp_path) == new
    header = json.loads((tmp_path / "config.json").read_text())
    del header["first_version"]
    (tmp_path / "config.json").write_text(json.dumps(header | {"format_version": 1}))
    agent_rl.train(presets.resolve(new, ["steps=1"]), tmp_path)
    assert "The run keeps optimizer.learning_rate=2e-05." in capsys.readouterr().out
    assert small.rows(tmp_path)[0]["learning_rate"] == pytest.approx(2e-5)
