import threading
import time

import pytest

from agent_rl import Action, End, Start, Step, Task, ToolCall, UsageError
from agent_rl.rollout import history
from agent_rl.rollout.environments import Environments
from agent_rl.rollout.policies import ExpertPolicy, Job
from agent_rl.text import shortened
from tests import small


class Scripted:
    """Answers with the steps in its task's data."""

    def reset(self, task):
        self.steps = list(task.data["steps"])
        return Start([{"role": "user", "content": "go"}])

    def step(self, action):
        step = self.steps.pop(0)
        if step == "raise":
            raise RuntimeError("the database is down")
        if step == "hang":
            threading.Event().wait(3)
        return Step(**step)

    def expert(self):
        return Action("act")


def play(*scripts, env=Scripted, **changes):
    config = small.config(**changes)
    envs = Environments(
        env,
        timeout=config.env.timeout,
        reward=config.env.reward,
        isolation=config.env.isolation,
        **config.rollout.limits,
    )
    jobs = [Job(Task(f"t{n}", {"steps": steps}), group=n) for n, steps in enumerate(scripts)]
    try:
        return envs.play(jobs, ExpertPolicy())
    finally:
        envs.close()


def test_the_reward_is_the_sum_of_step_rewards_or_else_the_completion():
    paid, partial, plain = play(
        [{"reward": 0.25}, {"reward": 2, "done": True, "completion": 1}],
        [{"done": True, "completion": 0.5}],
        [{"done": True, "success": True}],
    )
    outcomes = [(e.end, e.reward, e.success, e.completion) for e in (paid, partial, plain)]
    assert outcomes == [("done", 2.25, True, 1), ("done", 0.5, False, 0.5), ("done", 1, True, 1)]


@pytest.mark.parametrize(("capped", "reward"), [("keep", 0.5), ("zero", 0.0)])
def test_the_turn_cap_is_named_and_paid_by_config(capped, reward):
    (episode,) = play([{"completion": 0.5}] * 9, rollout__capped=capped)
    assert (episode.end, len(episode.turns), episode.reward) == (End.TURN_CAP, 3, reward)


def test_a_raising_or_hanging_environment_is_named_and_harms_no_other():
    fine, broken, hung = play(
        [{"done": True, "reward": 1}], [{"reward": 1}, "raise"], ["hang"], env__timeout=0.5
    )
    assert [episode.end for episode in (fine, broken, hung)] == ["done", "env_error", "env_timeout"]
    assert "the database is down" in broken.error and broken.failed and hung.failed


def test_a_schema_is_read_as_far_as_it_can_be():
    class Tooled(Scripted):
        def reset(self, task):
            field = {"$ref": "#/x"} if task.id == "t1" else {"type": "string", "required": True}
            function = {"name": "look", "parameters": {"properties": {"at": field}}}
            return Start(super().reset(task).messages, [{"type": "function", "function": function}])

    fine, dangling = play([{"done": True}], [{"done": True}], env=Tooled)
    assert fine.end == "done" and fine.tools[0]["function"]["parameters"]["required"] == ["at"]
    assert dangling.end == "done"
    assert dangling.tools[0]["function"]["parameters"] == {"properties": {"at": {"$ref": "#/x"}}}


def test_if_every_episode_fails_the_cause_is_given():
    with pytest.raises(UsageError, match="All 2 episodes failed.*RuntimeError: the database is down"):
        play(["raise"], ["raise"])


def per_turn(episode):
    return len(episode.turns) if episode.task.id == "t0" else float("nan")


def test_a_users_reward_replaces_the_environments_and_is_checked():
    script, name = [{}, {"done": True, "reward": 9}], "tests.rollout.test_play:per_turn"
    fine, wrong = play(script, script, env__reward=name)
    assert fine.reward == 2 and wrong.failed and "per_turn" in wrong.error and "float nan" in wrong.error


def test_without_lockstep_a_slow_environment_holds_up_no_other_and_slots_are_refilled():
    finished = []

    class Waiting(Scripted):
        def step(self, action):
            deadline = time.monotonic() + 10
            while self.steps == ["slow"] and len(finished) < 5 and time.monotonic() < deadline:
                time.sleep(0.01)
            finished.append(self.steps[0])
            return Step(done=True)

    play(["slow"], *[["quick"]] * 5, env=Waiting, rollout__lockstep=False, rollout__concurrency=2)
    assert finished == ["quick"] * 5 + ["slow"]


@pytest.mark.parametrize("length", [0, 64, 65, 66, 1000, 123456])
def test_a_long_observation_loses_its_middle(length):
    text = ("start" + "x" * length)[: max(0, length - 3)] + "end"[:length]
    short = shortened(text, 64)
    assert short == text if length <= 64 else len(short) <= 64 and short[:5] + short[-3:] == "startend"


def test_every_call_gets_an_answer():
    reply = Action(calls=(ToolCall("a"), ToolCall("b"))).to_message(0)
    for observation, texts in ((["1", "2"], ["1", "2"]), ("both", ["both", ""])):
        answers = history.answers(reply, observation, False, None)
        assert [answer["content"] for answer in answers] == texts
        assert [answer["tool_call_id"] for answer in answers] == [call["id"] for call in reply["tool_calls"]]
