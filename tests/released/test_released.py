"""What users wrote against the released version, and stored with it, works in this one."""

import json
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest

import agent_rl
from agent_rl.commands import main
from tests import small
from tests.released import runs, surface

HERE = pathlib.Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())


def assert_same_losses(workdir, expected):
    np.testing.assert_allclose(runs.losses(workdir), expected, rtol=1e-3, atol=1e-5)


def test_every_name_parameter_flag_and_key_is_still_there():
    now = surface.describe()
    assert {*EXPECTED["flags"]} <= {*now["flags"]} and {*EXPECTED["keys"]} <= {*now["keys"]}
    for name, old in EXPECTED["names"].items():
        new = now["names"][name]
        positional = [parameter[:2] for parameter in old if parameter[1] == "POSITIONAL_OR_KEYWORD"]
        assert [parameter[:2] for parameter in new[: len(positional)]] == positional, name
        assert {parameter[0] for parameter in old} <= {parameter[0] for parameter in new}, name
        assert {key for key, _, needed in new if needed} <= {key for key, _, needed in old if needed}, name


@pytest.mark.slow
@pytest.mark.parametrize("method", runs.METHODS)
def test_each_method_has_its_pinned_losses(stored, method):
    agent_rl.train(runs.METHODS[method], "run")
    assert_same_losses("run", EXPECTED["methods"][method])


def test_stored_runs_and_exports_score_as_they_did(stored):
    for name, expected in EXPECTED["logprobs"].items():
        scores = agent_rl.token_logprobs(agent_rl.load_model(name), runs.IDS)
        np.testing.assert_allclose(scores, expected, atol=1e-4, err_msg=name)
    for name in ("decisions", "chooser"):
        choice = vars(agent_rl.load_chooser(name).choose("Try door 7.", ["look", "enter", "finish"]))
        probabilities = pytest.approx(EXPECTED["choice"]["probabilities"], abs=1e-4)
        assert choice == EXPECTED["choice"] | {"probabilities": probabilities}


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_stored_run_goes_on_as_it_would_have(stored, name):
    earlier = small.rows(name, "evals.jsonl")
    agent_rl.train(runs.RUNS[name] | {"steps": runs.MORE_STEPS}, name)
    assert_same_losses(name, EXPECTED["continued"][name])
    assert small.rows(name, "evals.jsonl")[: len(earlier)] == earlier


def test_a_stored_study_keeps_its_runs_and_takes_more_steps(stored):
    figures = json.loads((stored / "study/comparison.json").read_text())
    log = (stored / "study/grpo/seed_0/metrics.jsonl").read_text()
    assert main(["compare", "--config=study.json", "--workdir=study"]) == 0
    assert json.loads((stored / "study/comparison.json").read_text())["results"] == figures["results"]
    assert main(["compare", "--config=study.json", "--workdir=study", "--config.steps=2"]) == 0
    longer = (stored / "study/grpo/seed_0/metrics.jsonl").read_text()
    assert longer.startswith(log) and len(longer.splitlines()) == 3


def migrated(line):
    return json.loads(line) | {
        "format_version": 2,
        "temperature": None,
        "weights_version": None,
    }


def test_a_stored_collection_is_extended(stored):
    for header in stored.glob(".collected.jsonl.parts/settings.json"):  # It names the run by its whole path.
        document = json.loads(header.read_text())
        old = document["settings"]["the player"]
        document["settings"]["the player"] = f"{stored}{old[old.index('/plain at') :]}"
        header.write_text(json.dumps(document))
    lines = (stored / "collected.jsonl").read_text().splitlines()
    assert main([*runs.COLLECT, "--max-tasks=5"]) == 0
    longer = (stored / "collected.jsonl").read_text().splitlines()
    assert len(longer) == 5 and [*map(json.loads, longer[:3])] == [*map(migrated, lines)]


@pytest.mark.slow
def test_a_program_that_uses_the_whole_public_surface_runs(stored):
    variables = os.environ | {"PYTHONPATH": str(HERE.parents[1]), "JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(
        [sys.executable, HERE / "program.py"], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
