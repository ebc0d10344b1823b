import collections
import json

import pytest

import agent_rl
from agent_rl import UsageError, presets
from agent_rl.commands import main
from agent_rl.envs import mix
from agent_rl.rollout.policies import ExpertPolicy, Job
from agent_rl.runs.tasks import open_environments
from tests import small
from tests.envs.parts import Echo
from tests.fake_endpoint import FakeEndpoint, completion

PARTS = {"guess": {"env": "examples.guess:Guess"}, "echo": {"env": "tests.envs.parts:Echo", "weight": 3}}


def opened(parts, **keys):
    return open_environments(presets.resolve({"env": {"name": "mix", "kwargs": parts}} | keys))


def test_each_part_has_its_share_of_any_stretch_and_every_task_is_played():
    with opened(PARTS) as envs:
        names = [task.id.partition("/")[0] for task in envs.tasks["train"]]
        assert {names[start : start + 8].count("guess") for start in range(len(names) - 8)} == {2}
        counts = collections.Counter(task.id for task in envs.tasks["train"])
        assert len(counts) == 62 and counts["echo/train0"] == counts["echo/train1"] == 90


@pytest.mark.parametrize("isolation", ["thread", pytest.param("process", marks=pytest.mark.slow)])
def test_each_part_is_evaluated_on_its_own(isolation):
    with opened(
        PARTS, **{"eval.max_test_tasks": 4, "env.isolation": isolation, "rollout.concurrency": 1}
    ) as envs:
        assert envs.has_expert()
        row = envs.summarize(envs.play([Job(task) for task in envs.tasks["test"]], ExpertPolicy()))
    expected = {"guess/tasks": 4, "guess/success": 1, "echo/tasks": 2, "echo/success": 0.5, "echo/turns": 1}
    assert expected.items() <= row.items() and row["success"] == pytest.approx(5 / 6)
    assert (row["echo/env/length"], row["echo/first"]) == (4, "test0") and "guess/env/length" not in row
    assert row["echo/success_interval"][0] < 0.5


def test_a_part_without_weight_is_only_evaluated():
    with opened(PARTS | {"desk": {"weight": 0, "kwargs": {"level": "easy"}}}) as envs:
        parts = {split: {task.data["mix_part"] for task in tasks} for split, tasks in envs.tasks.items()}
    assert parts["train"] == set(PARTS) and parts["test"] == {*PARTS, "desk"}


def test_a_part_of_prompts_has_its_own_file_and_takes_its_outcome_from_the_reward(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("prompt,answer\n" + "".join(f"Say {n}.,one\n" for n in range(10)))
    parts = PARTS | {"prompts": {"train_tasks": str(tmp_path / "t.csv"), "held_out": 0.2}}
    flags = ["env.name=mix", f"env.kwargs={json.dumps(parts)}", "env.reward=tests.envs.parts:exact,env"]
    flags += ["rollout.max_turns=1", "eval.max_test_tasks=2", "eval.temperatures=0", "endpoint.model=any"]
    with FakeEndpoint(lambda request: completion("one")) as server:
        flags = [f"--config.{flag}" for flag in [*flags, f"endpoint.url={server.url}"]]
        assert main(["evaluate", "--policy=endpoint", "--json", *flags]) == 0
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert (
        [row[f"{name}/success"] for name in parts] == [row[f"{name}/reward"] for name in parts] == [0, 0.5, 1]
    )


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({}, "needs a part with a weight"),
        ({"desk": 2}, "part 'desk': Write a part as"),
        ({"desk": {"wieght": 2}}, "Did you mean 'weight'"),
        ({"desk": {"weight": -1}}, "weight must be at least 0"),
        ({"desk": {"weight": float("nan")}}, "weight must be at least 0"),
        ({"dsk": {}}, "part 'dsk': Unknown environment"),
        ({"prompts": {}}, "part 'prompts': The environment has no tasks"),
        (PARTS | {"desk": {"weight": 1e-7}}, "more than 10,000,000 tasks"),
        (
            PARTS
            | {"broken": {"env": "prompts", "train_tasks": "examples.desk_agent:tasks", "held_out": 0.1}},
            "'broken/",
        ),
        ({"inner": {"env": "mix", "kwargs": PARTS}}, "a mix within a mix"),
    ],
)
def test_a_wrong_mix_is_refused_with_its_cause(parts, message):
    with pytest.raises(UsageError, match=message):
        opened(parts)


def test_only_a_mix_of_experts_has_one():
    assert not hasattr(mix(echo={"env": Echo}, prompts={})(), "expert")


@pytest.mark.slow
def test_a_run_logs_each_part(tmp_path):
    env = mix(letters={"env": small.Letters}, echo={"env": Echo})
    config = small.config(
        method="grpo", steps=1, env__shuffle=False, eval__max_test_tasks=2, eval__temperatures=[0]
    )
    tests = agent_rl.train(config, tmp_path, env)
    assert tests[-1]["echo/success"] == 0.5 and tests[-1]["letters/turns"] == 2
    (row,) = small.rows(tmp_path)
    assert (row["echo/episodes"], row["echo/reward"], row["letters/episodes"]) == (4, 1, 4)
    assert row["reward"] == pytest.approx((1 + row["letters/reward"]) / 2)
