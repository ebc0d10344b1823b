import json
import os
import signal

import jax
import numpy as np
import pytest

from agent_rl import hosts
from agent_rl.errors import UsageError
from agent_rl.runs.models import load_model
from tests import small
from tests.training import pod

SLOW_SECONDS = float(os.environ.get("AGENT_RL_TEST_SLOW_HOST_SECONDS", 3))
VARIABLES = ("AGENT_RL_COORDINATOR", "AGENT_RL_HOST_COUNT", "AGENT_RL_HOST_INDEX")


@pytest.fixture
def joins(monkeypatch):
    """Calls `connect` with these variables, and returns what `jax.distributed.initialize` was given."""

    def join(*values):
        calls = []
        monkeypatch.setattr(jax.distributed, "initialize", lambda **arguments: calls.append(arguments))
        for name, value in zip(VARIABLES, values, strict=False):
            monkeypatch.setenv(name, value)
        hosts.connect()
        return calls

    return join


def test_a_cluster_is_never_detected_unasked(joins, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("TPU_WORKER_ID", "1")
    assert joins() == []


def test_only_auto_lets_jax_detect_the_cluster(joins):
    assert set(joins("auto")[0]) == {"initialization_timeout", "local_device_ids"}
    (named,) = joins("node-1:8476", "4", "3")
    assert (named["coordinator_address"], named["num_processes"], named["process_id"]) == (
        "node-1:8476",
        4,
        3,
    )
    assert named["cluster_detection_method"] == "deactivate"
    assert joins("127.0.0.1:8476", "2", "0")[0]["coordinator_bind_address"] == "127.0.0.1:8476"
    assert not jax.config.jax_enable_preemption_service


@pytest.mark.parametrize(("tasks", "local", "expected"), [(2, 0, [0, 1, 2, 3]), (4, 1, [2, 3]), (8, 3, [3])])
def test_slurms_tasks_share_all_of_a_nodes_gpus(joins, monkeypatch, tasks, local, expected):
    variables = {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_STEP_NUM_NODES": 2, "SLURM_LOCALID": local}
    for name, value in (variables | {"SLURM_STEP_NUM_TASKS": tasks}).items():
        monkeypatch.setenv(name, str(value))
    assert joins("auto")[0]["local_device_ids"] == expected
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "6")
    with pytest.raises(UsageError, match="3 tasks cannot share a node's 4 GPUs"):
        joins("auto")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["node-1"], "NAME:PORT"),
        (["node-1:99999", "2", "0"], "NAME:PORT"),
        (["node-1:8476"], "number of hosts"),
        (["node-1:8476", "2", "2"], "counted from 0"),
        (["node-1:8476", "two", "0"], "'two'"),
    ],
)
def test_bad_variables_are_named(joins, values, message):
    with pytest.raises(UsageError, match=message):
        joins(*values)


def weights(workdir):
    return small.flat(load_model(workdir, step="last").variables)


def statuses(ended):
    return [host.status for host in ended]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return small.config_file(tmp_path_factory.mktemp("config"), **pod.SETTINGS)


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    """Two hosts, of which the second is slow at the first step."""
    workdir = tmp_path_factory.mktemp("unbroken")
    ended = pod.train(config, workdir, {}, {"sleep": 1, "seconds": SLOW_SECONDS}, timeout=600 + SLOW_SECONDS)
    assert statuses(ended) == [0, 0], ended
    return workdir, ended


@pytest.mark.slow
def test_two_hosts_keep_one_bank_and_one_console(unbroken):
    workdir, (first, second) = unbroken
    assert first.bank and first.bank == second.bank
    assert "skill_sd 4/4" in first.out and "skill_sd 4/4" not in second.out
    assert [row["step"] for row in small.rows(workdir)] == [1, 2, 3, 4]
    assert small.rows(workdir)[-1]["skill_share"] == 1
    lines = (workdir / "episodes/skill_sd-train-000001.jsonl").read_text().splitlines()
    assert len(lines) == 12 and len({len(json.loads(line)["messages"]) for line in lines}) > 1


@pytest.mark.slow
def test_two_hosts_agree_with_one_process(config, unbroken, tmp_path):
    workdir, (first, _) = unbroken
    (alone,) = pod.train(config, tmp_path, {})
    assert alone.status == 0, alone
    assert alone.bank == first.bank
    assert small.rows(tmp_path, "evals.jsonl") == small.rows(workdir, "evals.jsonl")
    for ours, theirs in zip(small.rows(tmp_path), small.rows(workdir), strict=True):
        assert (ours["reward"], ours["action_tokens"]) == (theirs["reward"], theirs["action_tokens"])
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4) and ours["grad_norm"] > 0
    np.testing.assert_allclose(weights(tmp_path), weights(workdir), atol=1e-5)


@pytest.mark.slow
def test_a_pod_that_meets_every_mishap_ends_like_an_unbroken_one(config, unbroken, tmp_path):
    def saved():
        return sorted(int(path.parent.name[-6:]) for path in tmp_path.glob("checkpoints/*/state.json"))

    # SIGTERM to one host, in a program that joined by itself and so has JAX's handler.
    ended = pod.train(config, tmp_path, {"heartbeat": 100}, {"heartbeat": 100, "terminate": 2})
    assert (statuses(ended), saved()) == ([0, 0], [1]), ended
    assert "Stopped by SIGTERM at step 1" in ended[0].out

    ended = pod.train(config, tmp_path, {"heartbeat": 8}, {"heartbeat": 8, "kill": 4})
    assert ended[0].status != 0 and ended[1].status == -signal.SIGKILL, ended
    assert "died" in ended[0].err and saved() == [1, 2], ended

    ended = pod.train(config, tmp_path, {"terminate": 4}, {"terminate": 4})
    assert (statuses(ended), saved()) == ([0, 0], [2, 3]), ended

    ended = pod.train(config, tmp_path, {}, {})
    assert statuses(ended) == [0, 0], ended
    workdir, (first, _) = unbroken
    assert ended[0].bank == ended[1].bank == first.bank
    for name in ("metrics.jsonl", "evals.jsonl"):
        assert small.rows(tmp_path, name) == small.rows(workdir, name)
    np.testing.assert_array_equal(weights(tmp_path), weights(workdir))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishaps", "survivor", "message"),
    [
        ([{}, {"raise": 1}], 0, "Error: Host 1 stopped: RuntimeError: the simulator is gone"),
        ([{"raise_in_collective": 1}, {}], 1, "Error: Host 0 stopped: RuntimeError: out of memory"),
        ([{}, {"raise_in_collective": 1}], 0, "Error: Host 1 stopped: RuntimeError: out of memory"),
        ([{"kill": 1}, {}], 1, "died"),
    ],
)
def test_when_one_host_fails_the_other_exits_and_says_why(config, tmp_path, mishaps, survivor, message):
    ended = pod.train(config, tmp_path, *mishaps)
    assert all(statuses(ended)), ended
    assert message in ended[survivor].err, ended


@pytest.mark.slow
def test_when_one_host_fails_while_the_other_hangs_both_save_the_last_step(config, tmp_path):
    ended = pod.train(config, tmp_path, {"hang": 2}, {"raise": 2})
    assert statuses(ended) == [2, 1], ended
    assert "Host 1 stopped: RuntimeError: the simulator is gone" in ended[0].err
    assert (tmp_path / "checkpoints/skill_sd-000001/state.json").exists()


@pytest.mark.slow
def test_sigterm_to_a_host_that_waits_for_a_hung_one_saves_on_both(config, tmp_path):
    ended = pod.train(config, tmp_path, {"hang": 2}, {"terminate_later": 2})
    assert statuses(ended) == [0, 0], ended
    assert (tmp_path / "checkpoints/skill_sd-000001/state.json").exists()


@pytest.mark.slow
def test_hosts_that_share_no_folder_are_refused_before_they_train(config, tmp_path):
    ended = pod.train(config, tmp_path / "{host}", {}, {})
    assert statuses(ended) == [2, 2], ended
    assert all("a file system that all hosts mount" in host.err for host in ended)
