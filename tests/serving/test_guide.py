"""Runs the commands of docs/your-harness.md as written, but smaller, with a real model and real clients."""

import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import agent_rl
from tests import small

pytestmark = pytest.mark.slow

SMALLER = [
    f"--config.{setting}"
    for setting in ("eval.validation_tasks=0", "eval.test_tasks=8", "eval.temperatures=0", "rollout.tasks=4")
]


@pytest.fixture(scope="module")
def guide(root):
    blocks = re.findall(r"```sh\n(.*?)```", (root / "docs/your-harness.md").read_text(), re.DOTALL)
    return [shlex.split(line) for line in "".join(blocks).replace("\\\n", " ").splitlines()]


@pytest.fixture(scope="module")
def place(root, tmp_path_factory):
    variables = os.environ | {"PYTHONPATH": str(root), "JAX_NUM_CPU_DEVICES": "1"}
    return {"cwd": tmp_path_factory.mktemp("guide"), "env": variables}


def run(words, place):
    start = [sys.executable, "-m", "agent_rl"] if words[0] == "agent-rl" else [sys.executable]
    done = subprocess.run([*start, *words[1:]], capture_output=True, text=True, **place)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def start(guide, place):
    run([*guide[0], *SMALLER, "--config.eval.test_tasks=0"], place)
    return place["cwd"] / "runs/start"


def test_the_guide(guide, place, start, serving):
    outputs = []
    for words in guide[1:]:
        if words[1] == "serve":
            address = serving(*words[2:], **place)
        elif words[0] == "python":
            run([*words[:3], address, words[4], "24"], place)
        elif words[1] == "train":
            run([*words, *SMALLER, "--config.steps=2", "--config.env.shuffle=false"], place)
        else:
            outputs.append(json.loads(run([*words, "--json"], place)))
    before, evaluated, after = outputs
    assert before["episodes"] == after["episodes"] == 48 and before["looped"] > 0
    assert before["tasks_written"] == len(small.rows(place["cwd"], "stuck.jsonl")) >= before["looped"]
    steps = small.rows(place["cwd"] / "runs/harness")
    assert sum(row.get("recovery_episodes", 0) for row in steps) > 0
    assert all(not row["failed"] and not row.get("diverged") and row["sampler_gap"] < 1e-4 for row in steps)
    (row,) = evaluated["results"]
    assert row["episodes"] == 8 and row["recovery_episodes"] > 0 and row["diverged"] == 0

    # The served run answers the agent as the same checkpoint did in its test.
    tested = small.rows(place["cwd"] / "runs/harness/episodes", "grpo-test-000002.jsonl")[:8]
    served = {row["task_id"]: row for row in small.rows(place["cwd"], "after.jsonl")}
    for episode in tested:
        assert replies(episode) == replies(served[episode["task"]["id"]])


def replies(episode):
    return [agent_rl.Action.from_message(m) for m in episode["messages"] if m["role"] == "assistant"]


def test_the_desk_as_a_harness_gives_the_tokens_and_the_update_of_the_env(start, tmp_path):
    from examples import desk_agent

    def trained(name, env, *more):
        settings = [
            f"model.name={start}",
            "warm_start.steps=0",
            "steps=2",
            "eval.test_tasks=0",
            "env.kwargs={}",
        ]
        settings += ["method=grpo", *more]  # Skills would differ: a harness never sends its last observation.
        config = agent_rl.load_config("tiny", [*SMALLER, *(f"--config.{setting}" for setting in settings)])
        agent_rl.train(config, tmp_path / name, env=env)
        episodes = small.rows(tmp_path / name / "episodes", "grpo-train-000002.jsonl")
        keys = ("context", "starts_segment", "tokens", "logprobs")
        turns = [[[turn[key] for key in keys] for turn in episode["turns"]] for episode in episodes]
        return turns, small.flat(agent_rl.load_model(tmp_path / name, step="last").variables)

    turns, weights = trained("env", None)
    own_turns, own_weights = trained("harness", desk_agent.run, "env.train_tasks=examples.desk_agent:tasks")
    assert turns == own_turns and max(map(len, turns)) > 2
    np.testing.assert_array_equal(weights, own_weights)
    assert not np.array_equal(weights, small.flat(agent_rl.load_model(start).variables))
