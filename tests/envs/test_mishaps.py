"""Environments that hang, round, or report what cannot be shown."""

import threading

import numpy as np
import pytest

from agent_rl import Action, Episode, Start, Step, Task
from agent_rl.analysis.statistics import summarize
from agent_rl.envs import runners
from agent_rl.envs.faults import ContractError, EnvError, EnvTimeout
from agent_rl.envs.functions import tool_env
from agent_rl.envs.host import Host
from agent_rl.envs.results import MAX_METRIC, checked_step


@pytest.mark.parametrize("close_hangs", [False, True])
def test_a_hung_environment_is_closed_or_named(close_hangs, monkeypatch, caplog):
    monkeypatch.setattr(runners, "_GRACE_SECONDS", 0.2 if close_hangs else 5)
    released, closes = threading.Event(), []

    class Hung:
        def reset(self, task):
            released.wait()

        def close(self):
            if close_hangs:
                released.wait()
            closes.append(True)

    try:
        with runners.make_runner(Hung, timeout=0.2) as runner, pytest.raises(EnvTimeout):
            runner.open().call("reset", Task("t")).result()
        assert closes == ([] if close_hangs else [True])
        assert ("could not be closed (reset gave no answer" in caplog.text) == close_hangs
    finally:
        released.set()


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (1.0000000000000002, 1),
        (0.9999999999999999, 1),
        (np.float32(1.0000001), 1),
        (-1e-17, 0),
        (0.999, 0.999),
    ],
)
def test_rounding_in_a_completion_is_forgiven(given, meant):
    assert checked_step(Step(done=True, completion=given), Action()).completion == meant
    env = tool_env(tools=[], score=lambda task, state, reply: given, prompt=lambda task: "Go.")()
    assert isinstance(env.reset(Task("t")), Start)
    assert env.step(Action("Done.")).success is (meant == 1)


@pytest.mark.parametrize("value", [1e308, -1e200, 10**400, 10**5000], ids=range(4))
def test_a_huge_metric_gives_a_message(value):
    with pytest.raises(ContractError, match="metric.* must be"):
        checked_step(Step(metrics={"size": value}), Action())


def test_the_largest_metrics_can_be_summarized():
    episodes = [Episode(Task(str(n)), metrics={"size": MAX_METRIC * (-1) ** n}) for n in range(100)]
    assert np.isfinite(summarize(episodes)["env/size_interval"]).all()


def test_escapes_in_an_error_stay_text():
    def broken():
        raise RuntimeError("\x1b[2J")

    with pytest.raises(EnvError, match=r"RuntimeError: \\x1b\[2J"):
        Host(broken).call("reset", Task("t"))
