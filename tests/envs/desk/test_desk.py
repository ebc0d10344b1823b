import functools
import os
import random
import subprocess
import sys

import huggingface_hub
import pytest

from agent_rl import Action, Task, ToolCall, UsageError
from agent_rl.chat import Chat
from agent_rl.envs.desk import Desk
from agent_rl.envs.desk.catalogue import LEVELS, WRITES
from agent_rl.envs.desk.generator import SIZES
from agent_rl.envs.splits import check_disjoint
from agent_rl.rollout import history

every_level = pytest.mark.parametrize("level", LEVELS)
RECORDS = {
    "101": {"kind": "order", "owner": "Ann", "locked": True},
    "202": {"kind": "order", "owner": "Ben", "locked": False},
}
GOAL = {"tool": "refund_order", "id": "101", "value": None, "quoted": "107"}
TASK = Task("t", {"request": "Refund Ann's order 107.", "records": RECORDS, "goals": [GOAL]})


@functools.cache
def tasks(level, split):
    return Desk(level).tasks(split)


def call(name, **arguments):
    return Action(calls=(ToolCall(name, arguments),))


def finish(env):
    """The expert's actions and their steps, to the episode's end."""
    played = []
    while not (played and played[-1][1].done):
        assert len(played) < 25
        played.append((action := env.expert(), env.step(action)))
    return played


def test_an_episode_with_both_ordinary_errors():
    env = Desk()
    env.reset(TASK)
    assert [(str(*action.calls), step.observation, step.completion) for action, step in finish(env)] == [
        ('refund_order(id="107")', ["Error: no such order."], 0),
        ('find_order(customer="Ann")', ["101"], 0.25),
        ('refund_order(id="101")', ["Error: order is locked."], 0.25),
        ('unlock_order(id="101")', ["Unlocked. Try again."], 0.5),
        ('refund_order(id="101")', ["OK."], 0.75),
        ("", "", 1),
    ]


@pytest.mark.parametrize(
    "wrong", [ToolCall("refund_order", {"id": 202}), ToolCall("ship_order", {"id": "101"})]
)
def test_a_wrong_irreversible_write_ends_the_episode(wrong):
    env = Desk()
    env.reset(TASK)
    env.step(call("unlock_order", id="101"))
    step = env.step(Action(calls=(wrong, ToolCall("refund_order", {"id": "101"}))))
    assert step.observation == ["Error: not what was asked.", "Error: not run."]
    assert (step.done, step.success, step.completion) == (True, False, 0.25)
    assert step.metrics == {"irreversible_errors": 1}


@every_level
def test_stopping_at_once_earns_nothing(level):
    env = Desk(level)
    for task in tasks(level, "validation"):
        env.reset(task)
        step = env.step(Action("Done."))
        assert (step.done, step.success, step.completion) == (True, False, 0)


@every_level
@pytest.mark.parametrize("split", SIZES)
def test_the_expert_solves_tasks_with_only_the_ids_it_was_told(level, split):
    env = Desk(level)
    for task in tasks(level, split)[:256]:
        told = env.reset(task).messages[-1]["content"]
        played = finish(env)
        for action, step in played[:-1]:
            assert next(iter(action.calls[0].arguments.values())) in told
            told += " " + step.observation[0]
        completions = [step.completion for _, step in played]
        assert completions == sorted(completions)
        assert played[-1][1].success and completions[-1] == 1


@every_level
def test_the_privileged_calls_solve_the_task(level):
    env = Desk(level)
    for task in tasks(level, "validation"):
        names = {}
        for tool in env.reset(task).tools:
            name, keys = tool["function"]["name"], tool["function"]["parameters"]["required"]
            names[name] = lambda *values, n=name, k=keys: call(n, **dict(zip(k, values, strict=True)))
        for action in eval(f"[{task.privileged}]", names):
            env.step(action)
        assert env.step(Action("Done.")).success


def blunder(rng, tools, task):
    function = rng.choice(tools)["function"]
    records, goal = task.data["records"], rng.choice(task.data["goals"])
    words = [*records, *(r["owner"] for r in records.values()), *[goal["id"]] * 9, goal["quoted"], "", [1]]
    properties = function["parameters"]["properties"]
    arguments = {name: rng.choice(schema.get("enum", words)) for name, schema in properties.items()}
    name = function["name"]
    odd = [ToolCall(name), ToolCall("help"), ToolCall(name, error="not closed")]
    return Action(calls=(rng.choice(odd) if rng.random() < 0.1 else ToolCall(name, arguments),))


@every_level
def test_the_expert_recovers_from_any_state_that_is_not_ruined_and_the_key_names_the_state(level):
    rng, env, recovered = random.Random(0), Desk(level), 0
    for task in tasks(level, "validation")[:40]:
        meanings = {}
        for _ in range(12):
            tools = env.reset(task).tools
            for _ in range(rng.randint(1, 10)):
                step = env.step(env.expert() if rng.random() < 0.3 else blunder(rng, tools, task))
                meaning = (env.expert(), step.completion, step.done)
                assert meanings.setdefault(step.state_key, meaning) == meaning
                if step.done:
                    assert step.success != step.metrics["irreversible_errors"]
                    break
            else:
                assert finish(env)[-1][1].success
                recovered += 1
    assert recovered > 150


@every_level
def test_splits_share_no_task_and_no_customers_order(level):
    splits = {split: tasks(level, split) for split in SIZES}
    check_disjoint(splits)
    homes = {}
    for split, found in splits.items():
        for key, record in (item for task in found for item in task.data["records"].items()):
            if record["kind"] == "order":
                assert homes.setdefault((key, record["owner"]), split) == split


def test_the_shifted_split_has_new_wording_and_combinations():
    assert all(not set(write.wordings) & set(write.shifted) for write in WRITES.values())
    for level in LEVELS:
        train, shifted = tasks(level, "train"), tasks(level, "shifted")
        assert not any(" placed" in task.data["request"] for task in train)
        assert all(" placed" in task.data["request"] for task in shifted)
        if level != "easy":
            one, other = (
                {frozenset(g["tool"] for g in t.data["goals"]) for t in s} for s in (train, shifted)
            )
            assert not one & other


def test_the_levels_grow():
    assert [len(Desk(level).reset(TASK).tools) for level in LEVELS] == [5, 16, 29]


@pytest.mark.slow
def test_easy_episodes_stay_under_200_tokens():
    found = huggingface_hub.try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    if not isinstance(found, str):
        pytest.skip("download HuggingFaceTB/SmolLM2-135M-Instruct first")
    chat, env = Chat.load(os.path.dirname(found)), Desk()
    for task in tasks("easy", "validation"):
        start = env.reset(task)
        messages = list(start.messages)
        for turn, (action, step) in enumerate(finish(env)):
            reply = action.to_message(turn)
            messages += [reply, *history.answers(reply, step.observation, step.done, None)]
        transcript = chat.transcript(start.tools)
        assert len(transcript.prompt(messages[:-1])[0] + transcript.force(messages[-1])) < 200


def test_another_process_draws_the_same_tasks():
    code = "from agent_rl.envs.desk import Desk; print(Desk('hard').tasks('validation'))"
    out = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": "1"})
    assert out.decode().strip() == str(tasks("hard", "validation"))


def test_a_task_that_does_not_fit_is_refused():
    with pytest.raises(UsageError, match="no desk task"):
        Desk().reset(Task("t", {"question": "Why?"}))
    with pytest.raises(UsageError, match="Raise the level"):
        Desk().reset(tasks("hard", "shifted")[0])
