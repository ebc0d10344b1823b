import json
import pathlib
import re

import pytest

import agent_rl
from agent_rl import End, UsageError, presets
from agent_rl.runs.inference import Inference
from agent_rl.runs.tasks import open_environments
from tests import small
from tests.fake_endpoint import FakeEndpoint, completion

pytest.importorskip(
    "verifiers", reason="`make test-adapters` runs these in an environment that has verifiers"
)
pytestmark = pytest.mark.slow
HARNESS = "agent_rl.envs.verifiers:run"
LOCKERS = {"taskset": "locker", "max_tasks": 2, "splits": {"test": {"first": 5}}, "success_reward": 2}


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.syspath_prepend(folder := pathlib.Path(__file__).parent)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


def played(answer, kwargs, **keys):
    with FakeEndpoint(lambda request: answer(request["messages"])) as server:
        keys |= {"env.harness": HARNESS, "env.kwargs": kwargs, "eval.temperatures": [0]}
        config = presets.resolve(keys | {"endpoint": {"url": server.url, "model": "any"}})
        return [episode for _, episode in Inference("endpoint", config).evaluate("test", lambda: None)[1]]


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return completion(None, "tool_calls", tool_calls=[{"id": "a", "type": "function", "function": function}])


def burglar(messages):
    """It opens locker 5, and gets locker 6 wrong."""
    if len(messages) < 5:
        return call("book_code", locker=5) if len(messages) > 2 else call("crowbar")
    if len(messages) == 6:
        return call("door_enter", code=int(messages[-1]["content"].split()[0]))
    return completion("Go in, please.")


def test_tools_state_and_the_rubric_are_verifiers_own():
    won, lost = played(burglar, LOCKERS)
    assert [message["content"] for message in won.messages[:2]] == ["Be brief.", "Open locker 5."]
    assert sorted(tool["function"]["name"] for tool in won.tools) == ["book_code", "door_enter"]
    assert "Unknown tool 'crowbar'" in won.messages[3]["content"]
    assert (won.reward, won.success, won.metrics) == (2.5, True, {"opened": 1, "polite": 1, "replies": 4})
    assert (lost.reward, lost.success, lost.completion) == (0.5, False, 0.25)
    assert (
        re.fullmatch(r"55 from \d+", shared := won.messages[5]["content"])
        and lost.messages[5]["content"] == shared
    )


def test_an_episode_at_the_turn_cap_is_still_scored():
    (episode,) = played(burglar, LOCKERS | {"max_tasks": 1}, **{"rollout.max_turns": 3})
    assert (episode.end, episode.reward) == (End.TURN_CAP, 2)


def test_the_environment_may_play_the_user_and_a_broken_rubric_fails_its_episode():
    asked = []

    def answer(messages):
        if messages[-1]["content"] == "Again.":
            asked.append(messages)
        return completion("break" if asked and messages is asked[0] else "abc")

    broken, good = sorted(
        played(answer, {"taskset": "quiz"}, **{"env.held_out": 0.2}), key=lambda e: e.reward
    )
    assert [message["content"] for message in good.messages[1:]] == [
        "abc",
        "Again.",
        "abc",
    ] and good.reward == 0.75
    assert broken.end == End.ENV_ERROR and "the rubric broke" in broken.error


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"taskset": "absent"}, "taskset 'absent' not found"),
        ({"taskset": "locker"}, "endless. Set env.kwargs.max_tasks"),
        ({"taskset": "quiz"}, "no validation tasks of its own. Set env.held_out"),
        ({"taskset": "quiz", "config": {"taskset": {"frist": 1}}}, "frist"),
        ({"taskset": "quiz", "config": {"id": "user-sim"}}, "One agent is trained"),
    ],
)
def test_what_cannot_be_trained_is_refused(kwargs, message):
    with pytest.raises(UsageError, match=message):
        open_environments(presets.resolve({"env": {"harness": HARNESS, "kwargs": kwargs}}))


def test_a_model_trains_on_the_rubric(tmp_path, caplog):
    keys = {"env__harness": HARNESS, "env__kwargs": {"taskset": "quiz"}, "rollout__group_size": 4}
    agent_rl.train(small.config(method="grpo", steps=1, **keys), tmp_path)
    (row,) = small.rows(tmp_path)
    assert (row["failed"], row["turns"]) == (0, 2) and row["reward"] == row["env/plain"] > 0
    assert row["grad_norm"] > 0 and "model call failed" not in caplog.text
