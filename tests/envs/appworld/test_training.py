import contextlib
import json
import os
import subprocess
import sys
import time

import psutil
import pytest

SETTINGS = {
    "env.name": "appworld",
    "method": "grpo",
    "steps": 1,
    "warm_start.steps": 0,
    "model.scratch.layers": 1,
    "rollout.tasks": 1,
    "rollout.group_size": 2,
    "rollout.max_turns": 2,
    "rollout.max_reply_tokens": 8,
    "rollout.max_tokens": 1024,
    "eval.max_validation_tasks": 1,
    "eval.max_test_tasks": 0,
}


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_a_training_step_on_the_real_server_leaves_nothing_running(appworld_kwargs, tmp_path):
    settings = SETTINGS | {f"env.kwargs.{key}": value for key, value in appworld_kwargs.items()}
    command = [sys.executable, "-m", "agent_rl", "train", "--config=tiny", f"--workdir={tmp_path / 'run'}"]
    command += [f"--config.{key}={value}" for key, value in settings.items()]
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "TMPDIR": str(tmp_path)}
    servers = set()
    with subprocess.Popen(command, env=variables) as training:
        while training.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(training.pid).children(recursive=True)
                servers |= {process for process in family if "uvicorn" in process.cmdline()}
            time.sleep(0.2)
    assert training.returncode == 0

    (step,) = rows(tmp_path / "run/metrics.jsonl")
    assert (step["stage"], step["step"]) == ("grpo", 1) and step["action_tokens"] > 0
    episodes = [row for file in (tmp_path / "run/episodes").rglob("*.jsonl") for row in rows(file)]
    assert sorted(episode["task"]["family"] for episode in episodes) == ["birthday", "name", "name"]
    for episode in episodes:
        assert (episode["end"], episode["metrics"]) == ("turn_cap", {"tests_passed": 1 / 3})
    assert len(servers) >= 2 and not any(server.is_running() for server in servers)
    assert not list(tmp_path.glob("agent-rl-appworld-*"))
