"""Training on prompts and reward functions, from the guide to the tables."""

import json
import os
import pathlib
import re
import shlex
import subprocess
import sys

import pytest

import agent_rl
from agent_rl.commands import main
from tests import small
from tests.fake_endpoint import FakeEndpoint, completion

ROOT = pathlib.Path(__file__).parents[2]


def write_sums(folder, count):
    pairs = [(11 + n % 17, 12 + n // 17) for n in range(count)]
    rows = [
        {"prompt": f"What is {a} + {b}? Reply with the number only.", "answer": str(a + b)} for a, b in pairs
    ]
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "sums.jsonl"


def settings(folder):
    keys = {"method": "grpo", "steps": 1, "env__name": "prompts", "env__held_out": 0.2}
    return keys | {
        "env__train_tasks": write_sums(folder, 20),
        "eval__max_test_tasks": 4,
        "eval__temperatures": [1],
    }


def size(reply):
    return 100 * len(set(reply))


def test_each_reward_is_logged_and_shown_and_cut_replies_are_told_of(tmp_path, capsys):
    config, run = small.config(**settings(tmp_path), rewards__weights=[1, -2]), tmp_path / "run"
    rows = agent_rl.train(config, run, reward={"size": size, "fee": lambda reply, answer: int(answer)})
    out = capsys.readouterr().out
    for row in (*small.rows(run), *rows):
        assert row["reward"] == pytest.approx(row["reward/size"] - 2 * row["reward/fee"])
        assert row["truncated_replies"] > 0.5 and not any(key.startswith("env/") for key in row)
    assert small.rows(run)[0]["grad_norm"] > 0
    assert "of the replies were cut at a token limit" in out and "of replies cut short" in out
    assert re.search(rf"Reward +size +fee.*grpo[^\n]* {rows[-1]['reward']:.4g} \(", out, re.DOTALL)
    page = (run / "report.html").read_text()
    assert (
        "<th>fee</th>" in page and "Reward: size" in page and f"<b>{rows[-1]['reward/fee']:.3f}</b>" in page
    )
    assert agent_rl.load_config(run / "config.json").env.reward == f"{__name__}:size,<given>:fee"


def test_flags_name_functions_and_a_judge_and_compare_shows_them(tmp_path, capsys):
    with FakeEndpoint(lambda _: completion("Score: 4")) as server:
        keys = {"env__reward": f"{__name__}:size,judge", "judge__rubric": "Be right.", "judge__model": "j"}
        base = small.config_file(tmp_path, **settings(tmp_path), **keys, endpoint__url=server.url)
        arms = {"a": {}, "b": {"rewards.weights": [1, 1000]}}
        study = {"base": json.loads(base.read_text()), "arms": arms, "seeds": [0]}
        (tmp_path / "study.json").write_text(json.dumps(study))
        assert main(["compare", f"--config={tmp_path}/study.json", f"--workdir={tmp_path}/study"]) == 0
        assert re.search(r"Minus a.*Reward +size +judge\nb .* \+399\.600 ", capsys.readouterr().out)
        assert main(["evaluate", f"--model={tmp_path}/study/b/seed_0", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert row["reward"] == pytest.approx(row["reward/size"] + 400)


@pytest.mark.slow
def test_the_guide_goes_from_a_file_to_an_exported_model_in_under_20_lines(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    if not isinstance(
        hub.try_to_load_from_cache(name := agent_rl.default_config().model.name, "model.safetensors"), str
    ):
        pytest.skip(f"run: hf download {name}")
    example, script, commands = re.findall(
        r"```\w+\n(.*?)```", (ROOT / "docs/rewards.md").read_text(), re.DOTALL
    )[:3]
    assert (example + script + commands).count("\n") < 20
    with write_sums(tmp_path, 19).open("a") as file:
        file.write(example)
    shorter = "config.steps, config.rollout.tasks = 1, 2\nagent_rl.train("
    (tmp_path / "train.py").write_text(script.replace("agent_rl.train(", shorter))
    variables = os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    for program, *arguments in map(shlex.split, commands.splitlines()):
        command = [sys.executable, *{"python": [], "agent-rl": ["-m", "agent_rl"]}[program], *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    (row,) = small.rows(tmp_path / "runs/sums")
    assert 0 < row["reward/correct"] < 1 and row["grad_norm"] > 0
    assert (tmp_path / "sums-model/config.json").exists() and [*tmp_path.glob("sums-model/*.safetensors")]
