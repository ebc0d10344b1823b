"""Wrote `stored.tar.xz` and `expected.json`, with commit 01c3c1b on a CPU that has bfloat16 instructions.

Never run it with other code: the files stand for what users have. To check them, copy this folder into a
checkout of that commit, and run `python -m tests.released.store` there.
"""

import contextlib
import json
import pathlib
import shutil
import tarfile
import tempfile
from unittest import mock

import agent_rl
from agent_rl.commands import main
from tests.released import runs, surface

HERE = pathlib.Path(__file__).resolve().parent


def command(*words):
    assert main(words) == 0


def write_runs():
    for name, config in runs.RUNS.items():
        agent_rl.train(config, name)
        if name == "plain":
            command("export", "--workdir=plain", "--out=export")
    command("export", "--workdir=lora", "--out=adapter", "--adapter")
    command("export", "--workdir=decisions", "--out=chooser")
    for name, config in runs.AUTO_RUNS.items():
        with mock.patch("agent_rl.runs.models.default_dtype", return_value=name.split("_")[1]):
            agent_rl.train(config, name)
    pathlib.Path("study.json").write_text(json.dumps(runs.STUDY))
    command("compare", "--config=study.json", "--workdir=study")
    command(*runs.COLLECT, "--max-tasks=3")


def expectations():
    expected = {"logprobs": {}, "continued": {}, "methods": {}}
    for name in ("export", *runs.RUNS):
        expected["logprobs"][name] = agent_rl.token_logprobs(agent_rl.load_model(name), runs.IDS).tolist()
    choice = agent_rl.load_chooser("decisions").choose("Try door 7.", ["look", "enter", "finish"])
    expected["choice"] = vars(choice)
    for name, config in runs.RUNS.items():
        agent_rl.train(config | {"steps": runs.MORE_STEPS}, shutil.copytree(name, f"more/{name}"))
        expected["continued"][name] = runs.losses(f"more/{name}")
    for name, config in runs.METHODS.items():
        agent_rl.train(config, f"methods/{name}")
        expected["methods"][name] = runs.losses(f"methods/{name}")
    return expected | surface.describe()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_runs()
        with tarfile.open(HERE / "stored.tar.xz", "w:xz") as archive:
            archive.add(".")
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in expectations().items())
        (HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
