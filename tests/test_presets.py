import json
import pathlib

import numpy as np
import pytest

import agent_rl
from agent_rl import UsageError, presets
from agent_rl.runs.contract import load_method


@pytest.mark.parametrize("name", presets.preset_files())
def test_every_preset_resolves_and_survives_its_stored_form(name, tmp_path):
    stored = tmp_path / "config.json"
    stored.write_text(json.dumps({"config": agent_rl.load_config(name).to_dict()}), "utf-8-sig")
    assert presets.resolve(stored) == presets.resolve(name)


def test_overrides_take_their_keys_types_in_any_order():
    flags = [
        "--config.env.kwargs.size=[5, 6]",
        "--config.env.name=sokoban",
        "--config.optimizer.learning_rate=1",
        "--config.steps=1e3",
        "--config.eval.temperatures=0.5,0",
        "--config.rollout.history_turns=none",
        "--config.env.shuffle=False",
        "--config.model.name=123",
    ]
    config = presets.resolve("tiny", flags)
    assert config == presets.resolve("tiny", flags[::-1])
    assert (config.env.kwargs, config.steps, config.eval.temperatures) == ({"size": [5, 6]}, 1000, (0.5, 0))
    assert (config.rollout.history_turns, config.env.shuffle, config.model.name) == (None, False, "123")
    assert type(config.optimizer.learning_rate) is float and type(config.steps) is int


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.learning_rate=1", "Did you mean 'optimizer.learning_rate'"),
        ("learning_rate=1", "Did you mean '.*learning_rate'"),
        ("stepz=1", "Did you mean 'steps'"),
        ("method=grop", "Did you mean 'grpo'"),
        ("steps=-1", "steps should be greater than or equal to 0"),
        ("steps=many", "steps should be a valid integer"),
        ("steps=2.5", "steps should be a valid integer"),
        ("rollout.temperature=0", "should be greater than 0"),
        ("optimizer.learning_rate=NaN", "finite number"),
        ("rollout.group_size=1", "at least 2"),
        ("rollout.top_p=0.9", "would bias the probability ratios"),
        ("rollout.top_k=50", "would bias the probability ratios"),
        ("method=opd", "set teacher.model"),
        ("grpo.kl=true", "grpo.kl should be a number"),
        ("eval.temperatures=1,-1", "greater than or equal to 0"),
        ("steps", "--config.key=value"),
    ],
)
def test_a_bad_override_names_its_cause(override, message):
    with pytest.raises(UsageError, match=message):
        load_method(presets.resolve("tiny", [override]))


def test_a_bad_preset_or_file_names_its_cause(tmp_path):
    (tmp_path / "empty.py").touch()
    (tmp_path / "typo.py").write_text(
        "import agent_rl\ndef get_config():\n    agent_rl.default_config().rollout.task = 1"
    )
    (tmp_path / "run.yaml").write_text("seed: 1")
    cases = {
        tmp_path / "run.yaml": "Python or JSON",
        "quikstart": "Did you mean 'quickstart'",
        tmp_path / "absent.py": "no config file",
        tmp_path / "empty.py": "must define get_config",
        tmp_path / "typo.py": 'Did you mean "tasks"',
    }
    for source, message in cases.items():
        with pytest.raises(UsageError, match=message):
            presets.resolve(source)


def test_the_reference_lists_every_key_as_the_code_has_it():
    page = (pathlib.Path(__file__).parents[1] / "docs/config.md").read_text()
    rows = [
        f"| `{name}` | `{json.dumps({} if name.endswith('kwargs') else field.default)}` | "
        + (
            "One of " + ", ".join(f"`{v}`" for v in field.type.__args__) + ". "
            if "Literal" in str(field.type)
            else ""
        )
        + f"{field.metadata['doc']} |"
        for name, field in presets.key_fields()
    ]
    listed = [line for line in page.partition("## Keys")[2].splitlines() if line.startswith("| `")]
    assert listed == rows, "docs/config.md should list:\n" + "\n".join(rows)


def test_numpy_numbers_and_a_file_under_the_home_folder_are_taken(tmp_path, monkeypatch):
    config = presets.resolve({"seed": np.int64(3), "optimizer": {"learning_rate": np.float64(0.5)}})
    assert json.dumps([config.seed, config.optimizer.learning_rate]) == "[3, 0.5]"
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.json").write_text('{"seed": 4}')
    assert presets.resolve("~/mine.json").seed == 4
