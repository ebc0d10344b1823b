import io
import json
import os
import pathlib
import re
import subprocess
import sys

import pytest

from agent_rl.commands import main
from agent_rl.data.tasks import load_tasks
from agent_rl.envs import check, registry
from agent_rl.envs.splits import check_disjoint

ROOT = pathlib.Path(__file__).parents[2]
ECHO = """
from agent_rl import Start, Step

class Echo:
    def reset(self, task):
        return Start([{"role": "user", "content": task.data["text"]}])

    def step(self, action):
        return Step(repr(action.text), reward=1 / (action.text != "fail"))
"""


@pytest.fixture
def play(monkeypatch, capsys):
    def play(typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        status = main(["play", *flags])
        out, err = capsys.readouterr()
        return out.splitlines() if status == 0 else (status, err)

    return play


@pytest.fixture
def echo(tmp_path, monkeypatch):
    (tmp_path / "echo_env.py").write_text(ECHO)
    (tmp_path / "t.jsonl").write_text(json.dumps({"text": "Zoë \x1b[2J"}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return "--env=echo_env:Echo", "--tasks=t.jsonl"


def test_a_text_environment_is_won(play):
    lines = play("50\n\nten\r\n2\nunread\n", "--env=examples.guess:Guess", "--task=1")
    assert lines[1:-1] == ["Lower.", "Reply with a number.", "Right."]
    assert json.loads(lines[-1]) == {
        "format_version": 1,
        "success": True,
        "completion": 1,
        "turns": 3,
        "reward": 1,
        "done": True,
    }


@pytest.mark.parametrize("call", ['price("apple")', '{"name": "price", "arguments": {"item": "apple"}}'])
@pytest.mark.parametrize("bill", [60, 61])
def test_calls_are_typed_as_python_or_json(play, call, bill):
    lines = play(f"{call}\n{bill}\n", "--env=examples.shop:Shop", "--split=validation")
    assert lines[-3:-1] == ["price(item): The price of one item.", "3"]
    assert json.loads(lines[-1])["success"] is (bill == 60)


def test_an_example_takes_its_tasks_from_a_spreadsheet(play, tmp_path):
    (tmp_path / "t.csv").write_text("Bills\r\nID;Item;Count\r\na1;apple;3\r\n", encoding="utf-8-sig")
    lines = play("9\n", "--env=examples.shop:Shop", f"--tasks={tmp_path}/t.csv")
    assert json.loads(lines[-1])["success"]


def test_replies_span_lines_and_text_cannot_drive_the_terminal(play, echo):
    lines = play("a\\\nb\n```\nx\n\n```\n", *echo)
    assert lines[:-1] == [r"[user] Zoë \x1b[2J", r"'a\nb'", r"'```\nx\n\n```'"]
    assert json.loads(lines[-1]) == {
        "format_version": 1,
        "success": False,
        "completion": 0,
        "turns": 2,
        "reward": 2,
        "done": False,
    }


def test_a_failing_environment_has_no_outcome(play, echo):
    status, error = play("fail\n", *echo)
    assert status == 2
    assert re.search(r"ZeroDivisionError.*echo_env.py:9", error)


def test_the_program_runs_without_jax_on_an_ascii_terminal(echo):
    command = [sys.executable, "-X", "importtime", "-m", "agent_rl", "play", *echo]
    variables = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, input=b"\xff\n", capture_output=True, env=variables, check=True)
    assert json.loads(done.stdout.splitlines()[-1])["turns"] == 1
    assert not re.search(rb"\| +jax\b", done.stderr)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "--env=desk"),
        (("--env=desk", "--split=validation", "--task=128"), "from 0 to 127"),
        (("--env=desk", "--kwargs=level"), "JSON object"),
        (("--env=desk", '--kwargs={"level": "eazy"}'), "Did you mean 'easy'"),
        (("--env=desk", "--split=dev"), "Unknown desk split"),
    ],
)
def test_bad_flags_are_refused(play, flags, message):
    status, error = play("", *flags)
    assert status == 2
    assert message in error


@pytest.mark.parametrize("name", ["Guess", "Shop"])
def test_the_guides_examples_are_short_sound_and_the_files_that_run(name):
    source = (ROOT / f"examples/{name.lower()}.py").read_text()
    assert len(source.splitlines()) < 30
    assert f"```python\n{source}```" in (ROOT / "docs/your-environment.md").read_text()
    make_env = registry.factory(f"examples.{name.lower()}:{name}")
    check(make_env)
    check_disjoint({split: load_tasks(None, split, make_env) for split in ("train", "validation", "test")})
