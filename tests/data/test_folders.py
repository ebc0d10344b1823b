"""Folders in which logs lie among other files."""

import json

import pytest

from agent_rl import UsageError
from agent_rl.data.logs.reader import read_episodes
from tests.data.agent_logs import messages, outcome, reply, user

CHAT = {"messages": [user("Tide?"), reply("Noon.")]}
STEPS = [{"source": "user", "message": "Tide?"}, {"source": "agent", "message": "Noon."}]
ATIF = {"schema_version": "ATIF-v1.7", "steps": STEPS}


def read(folder, files, start=""):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(value if isinstance(value, str) else json.dumps(value, indent=1))
    faults = []
    return list(read_episodes(folder / start, faults.append)), faults


def trial(name, rewards, **result):
    result = {"task_name": name, "trial_name": name, "verifier_result": {"rewards": rewards}} | result
    return {
        f"job/{name}/result.json": result,
        f"job/{name}/config.json": {"trial_name": name},
        f"job/{name}/verifier/reward.json": rewards,
    }


def test_a_job_of_harbor_gives_each_trial_once_with_its_reward(tmp_path):
    files = {"job/config.json": {"job_name": "job"}, "job/result.json": {"n_total_trials": 4}}
    for name, rewards in {"a": {"reward": 1, "time": 9}, "b": {"passed": 0.5}, "c": None}.items():
        files |= trial(name, rewards) | {f"job/{name}/agent/trajectory.json": ATIF}
    files["job/a/agent/sessions/copy.json"] = CHAT
    graded = [
        {"step_name": s, "verifier_result": {"rewards": {"reward": r}}} for s, r in (("x", 1), ("y", 0))
    ]
    files |= trial("d", {"reward": 0.5}, step_results=graded)
    files |= {f"job/d/steps/{step}/agent/trajectory.json": ATIF for step in "xy"}
    episodes, faults = read(tmp_path, files)
    expected = [("a", True, 1), ("b", False, 0.5), ("c", False, 0), ("d", True, 1), ("d", False, 0)]
    assert list(map(outcome, episodes)) == expected and not faults
    assert outcome(read(tmp_path, {}, "job/a/agent/trajectory.json")[0][0]) == expected[0]


def test_a_damaged_verdict_is_named_and_not_taken_for_a_failure(tmp_path):
    files = trial("a", {}) | {"job/a/result.json": "{", "job/a/agent/trajectory.json": ATIF, "z.json": CHAT}
    episodes, (fault,) = read(tmp_path, files)
    assert len(episodes) == 1 and "its outcome cannot be read from" in fault


def test_side_files_are_passed_over_only_in_their_own_layouts(tmp_path):
    files = {
        "claude/s/subagents/agent-a1.meta.json": {"agentType": "Explore"},
        "verifiers/metadata.json": {"env_id": "tides"},
        "verifiers/results.jsonl": json.dumps(CHAT),
        "mine/result.json": CHAT,
        "mine/config.json": {"seed": 1},
    }
    episodes, (fault,) = read(tmp_path, files)
    assert len(episodes) == 2 and "mine/config.json:1: not a conversation" in fault


@pytest.mark.parametrize("start", ["", "s/events"])
def test_openhands_may_have_a_file_for_each_event(tmp_path, start):
    said = [(("user", "agent")[n % 2], str(n)) for n in range(12)]
    files = {
        f"s/events/{text}.json": {"source": source, "action": "message", "args": {"content": text}}
        for source, text in said
    }
    (episode,), faults = read(tmp_path, files | {"s/metadata.json": {"title": "Tides"}}, start)
    assert messages(episode) == [(user if s == "user" else reply)(text) for s, text in said] and not faults


def test_another_folder_called_events_holds_a_log_in_each_file(tmp_path):
    episodes, _ = read(tmp_path, {"events/1.json": CHAT, "events/2.json": CHAT})
    assert [episode.task.id for episode in episodes] == ["events/1.json:1", "events/2.json:1"]


def test_an_inspect_archive_names_its_converter(tmp_path):
    with pytest.raises(UsageError, match=r"run\.eval:1: an Inspect archive; run `inspect log convert"):
        read(tmp_path, {"run.eval": "PK"})
