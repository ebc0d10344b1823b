import itertools
import os
import random
import time

import pytest

from agent_rl import Action, Env, Start, Step, Task, UsageError
from agent_rl.envs import check, registry, tool_env

OPENING = Start([{"role": "user", "content": "Go."}])
TOOL = {"type": "function", "function": {"name": "look"}}
HUGE = {"type": "function", "function": {"name": "look", "parameters": {"anyOf": [{}] * 20_000}}}


def make(reset=lambda task: OPENING, step=lambda task, action: Step("Yes."), **methods):
    class Made(Env):
        def tasks(self, split):
            return [Task(str(n), {"n": n}) for n in range(20)]

        def reset(self, task):
            self.task = task
            return reset(task)

        def step(self, action):
            return step(self.task, action)

    return type("Made", (Made,), methods)


def test_a_sound_environment_passes_in_silence(caplog):
    check(make())
    check("desk", kwargs={"level": "hard"})
    assert not caplog.records


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("Go.", "must be an agent_rl.Start, not str"),
        (Start("Go."), "messages must be a list"),
        (Start([{"role": "human", "content": "Go."}]), "a message must be"),
        (Start([{"role": "user", "content": 3}]), "a message must be"),
        (Start(OPENING.messages, [print]), "a tool must be"),
        (Start([{"role": "user", "content": "Go.", "x": {1}}]), "only JSON values"),
        (Start(OPENING.messages, [HUGE]), "'look' cannot be read: its schema has more than 20,000 parts"),
    ],
)
def test_a_wrong_opening_is_named(start, message):
    with pytest.raises(UsageError, match=f"reset broke the contract: .*{message}"):
        check(make(reset=lambda task: start))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (("Yes.", 1.0, True), "must be an agent_rl.Step, not tuple"),
        (Step(3), "observation must be text"),
        (Step(["a", "b"]), "2 results for 0 calls"),
        (Step(reward=float("nan")), "reward must be a finite number"),
        (Step(reward="1"), "reward must be a finite number"),
        (Step("Yes.", 0.5), "done must be True or False"),
        (Step(completion=50), "completion must be a number from 0 to 1"),
        (Step(metrics={"time": float("inf")}), "metrics must be"),
        (Step(state_key=(1, 2), success="yes"), "success must be.*; state_key must be"),
    ],
)
def test_a_wrong_step_is_named(step, message):
    with pytest.raises(UsageError, match=f"step broke the contract: .*{message}"):
        check(make(step=lambda task, action: step))


def test_the_expert_leads_to_mistakes_that_only_a_win_shows():
    def step(task, action):
        return Step(done=True, reward=float("inf")) if action.text == "win" else Step("No.")

    with pytest.raises(UsageError, match="expert's actions.*finite"):
        check(make(step=step, expert=lambda self: Action("win")))
    with pytest.raises(UsageError, match="expert must return an agent_rl.Action"):
        check(make(expert=lambda self: "win"))


def test_a_reset_that_is_not_repeatable_is_refused_and_hidden_chance_earns_a_warning(caplog):
    counter = itertools.count()
    with pytest.raises(UsageError, match="not repeatable"):
        check(make(reset=lambda task: Start([{"role": "user", "content": str(next(counter))}])))
    check(make(step=lambda task, action: Step(str(next(counter)))))
    assert "answered the same actions differently" in caplog.text


def test_what_an_untrained_model_does_must_not_raise():
    with pytest.raises(UsageError, match=r"'Hello.'.*ValueError.*test_contract.py:\d+"):
        check(make(step=lambda task, action: Step(str(int(action.text)))))

    def step(task, action):
        return Step([{"look": "A room."}[call.name] for call in action.calls])

    with pytest.raises(UsageError, match="unknown tool: step raised KeyError"):
        check(make(lambda task: Start(OPENING.messages, [TOOL]), step))


def test_every_tool_is_tried():
    def first() -> None: ...

    def capital(country: str) -> str:
        return {"France": "Paris"}[country]

    with pytest.raises(UsageError, match=r'capital\(country="1"\).*KeyError.*raise agent_rl.envs.ToolError'):
        check(tool_env([first, capital], lambda *_: 0), [{"prompt": "Go."}])


@pytest.mark.parametrize("seed", range(20))
def test_occasional_faults_do_not_keep_an_environment_from_training(seed):
    rng = random.Random(seed)
    failed = []

    def step(task, action):
        if rng.random() < 0.1:
            failed.append(task.id)
            raise OSError("flaky")
        return Step("Yes.")

    check(make(lambda task: Start(OPENING.messages, [TOOL]), step))
    assert len(set(failed)) < 5


def test_a_hang_earns_a_warning_unless_every_task_hangs(caplog):
    check(make(reset=lambda task: OPENING if task.data["n"] else time.sleep(60)), timeout=0.5)
    assert "fails at times. Task '0'" in caplog.text
    with pytest.raises(UsageError, match="no answer in 0.05 s"):
        check(make(reset=lambda task: time.sleep(60)), timeout=0.05)


@pytest.mark.slow
def test_a_crash_is_reported_from_a_process():
    with pytest.raises(UsageError, match="died in reset .exit status 3"):
        check(make(reset=lambda task: os._exit(3)), [Task("t")], isolation="process")


def test_tasks_may_come_from_a_path_and_may_not_be_empty(tmp_path):
    (tmp_path / "t.csv").write_text("id,question\nq1,Why?\n")
    with pytest.raises(UsageError, match="needs the field 'prompt', and task 'q1' has question"):
        check(tool_env([], lambda *_: 0), tmp_path / "t.csv")
    with pytest.raises(UsageError, match="has no tasks"):
        check(make(), [])


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("desc", {}, "Did you mean 'desk'.*package.module:Class"),
        ("desk", {"levl": "hard"}, "Did you mean 'level'"),
        ("no_such_module:Env", {}, "Cannot import 'no_such_module'"),
        ("examples.guess:Gues", {}, "Did you mean 'Guess'"),
        ("examples.guess:Guess", {"size": 1}, "Unknown Guess argument 'size'"),
        (lambda size: None, {}, "missing a required argument: 'size'"),
        (make()(), {}, "not an instance"),
    ],
)
def test_a_wrong_name_or_argument_is_refused(env, kwargs, message):
    with pytest.raises(UsageError, match=message):
        registry.factory(env, kwargs)
