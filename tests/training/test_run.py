"""The train command, as a user runs it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest

import agent_rl
from agent_rl import Start
from agent_rl.commands import main
from agent_rl.model import locate
from agent_rl.runs import health
from agent_rl.runs.display import Display
from agent_rl.runs.store.checkpoints import CheckpointId, Checkpoints
from tests import small
from tests.checkpoints import reference_logprobs

EVALUATED = {
    "eval__max_validation_tasks": 3,
    "eval__max_test_tasks": 4,
    "eval__every": 1,
    "warm_start__steps": 2,
}


def command(folder, workdir="run", **changes):
    return [
        "train",
        f"--config={small.config_file(folder)}",
        f"--workdir={folder / workdir}",
        *small.flags(**changes),
    ]


def in_new_process(arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "agent_rl", *arguments], capture_output=True, text=True, timeout=600, **options
    )


def test_a_run_tests_each_stage_keeps_its_best_and_continues_when_steps_rise(tmp_path, capsys):
    arguments = command(tmp_path, steps=4, records__keep_checkpoints=1, records__keep_episodes=2, **EVALUATED)
    assert main(arguments) == 0
    run, shown = tmp_path / "run", capsys.readouterr().out
    assert all(
        word in shown for word in ("4 held-out tasks", "Loop rate", "Before training", "After training")
    )

    evals = small.rows(run, "evals.jsonl")
    validations = [row for row in evals if (row["stage"], row["split"]) == ("skill_sd", "validation")]
    best = max(validations, key=lambda row: (row["success"], row["reward"], row["step"]))["step"]
    tests = [(row["stage"], row["step"], row["temperature"]) for row in evals if row["split"] == "test"]
    assert tests == [
        (*end, t) for end in (("base", 0), ("warm_start", 2), ("skill_sd", best)) for t in (0.7, 0)
    ]
    assert set(Checkpoints(run).marks()) == {
        CheckpointId("warm_start", 2),
        CheckpointId("skill_sd", best),
        CheckpointId("skill_sd", 4),
    }
    np.testing.assert_array_equal(
        *(small.flat(agent_rl.load_model(run, step=s).variables) for s in ("best", best))
    )
    assert len(list(run.glob("episodes/*-train-*"))) == 2 and (run / "report.html").exists()
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert min(last[f"time/{key}"] for key in ("sampling", "teacher", "update", "tokens_per_second")) > 0

    assert main(arguments) == 0 and small.rows(run, "evals.jsonl") == evals
    assert main([*arguments, "--config.steps=5"]) == 0
    assert [row["step"] for row in small.rows(run)] == [1, 2, 1, 2, 3, 4, 5]
    assert main([*arguments, "--config.steps=3"]) == 2 and "is at step 5" in capsys.readouterr().err
    before = (run / "config.json").read_bytes()
    assert main([*arguments, "--config.seed=1"]) == 2 and "seed was 0 and is now 1" in capsys.readouterr().err
    assert (run / "config.json").read_bytes() == before


@pytest.mark.slow
def test_four_steps_equal_two_then_a_new_process_then_two(tmp_path):
    settings = {"teacher__sync_every": 3, "skills__delay": 2, "grpo__kl": 0.1, "warm_start__steps": 1}
    assert main(command(tmp_path, "whole", steps=4, **settings)) == 0
    assert main(command(tmp_path, "split", steps=2, **settings)) == 0
    resumed = in_new_process(command(tmp_path, "split", steps=4, **settings))
    assert resumed.returncode == 0 and "Resuming from step 2" in resumed.stdout, resumed.stderr

    whole, split = tmp_path / "whole", tmp_path / "split"
    assert small.rows(whole) == small.rows(split) and small.rows(whole)[-1]["skill_share"] == 1
    for name in (
        "episodes/skill_sd-train-000004.jsonl",
        "skills.json",
        "checkpoints/skill_sd-000004/state.json",
    ):
        assert (whole / name).read_bytes() == (split / name).read_bytes()
    checksums = Checkpoints(whole).state(CheckpointId("skill_sd", 4))["checksums"]
    assert set(checksums) == {"trainable", "optimizer", "teacher", "reference"}
    np.testing.assert_array_equal(*(small.flat(agent_rl.load_model(run).variables) for run in (whole, split)))


class Wordy(small.Letters):
    def reset(self, task):
        super().reset(task)
        return Start([{"role": "user", "content": " ".join(map(str, range(500)))}])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env__name": "dsek"}, "Did you mean 'desk'"),
        ({"mesh__fsdp": 3}, "does not fit 8 device"),
        ({"mesh__tensor": 8}, "does not divide the model's"),
        ({"model__name": "/no/such/model"}, "is not a folder"),
        ({"env__name": "tests.training.test_run:Wordy"}, "Raise that, or shorten the prompt"),
        ({"rollout__max_tokens": 10**6}, "the context of scratch is 32768"),
        ({"grpo__advantage": "centred"}, "Did you mean 'centered'"),
        ({"skills__writer": "bultin"}, "Did you mean 'builtin'"),
        ({"losses": ["no_such_module:loss"]}, "Cannot import 'no_such_module'"),
        (
            {"teacher__acts": True, "rollout__cache_tokens": small.config().rollout.max_tokens},
            "cache_tokens must hold",
        ),
        ({"env__test_tasks": "split:train", "eval__max_test_tasks": 1}, "overlap"),
    ],
)
def test_bad_input_gets_a_short_message_and_leaves_no_folder(tmp_path, capsys, changes, message):
    assert main(command(tmp_path, **changes)) == 2
    error = capsys.readouterr().err
    assert message in error and len(error) < 500 and not (tmp_path / "run").exists()


class Untaught:
    tasks, reset, step = small.Letters.tasks, small.Letters.reset, small.Letters.step


def test_it_warns_of_tasks_that_never_recur_and_of_a_warm_start_without_episodes(tmp_path, capsys):
    agent_rl.train(small.config(skills__per="task", steps=3, warm_start__steps=1), tmp_path, Untaught)
    shown = capsys.readouterr().out
    assert (
        shown.index("No task will recur")
        < shown.index("The warm start is left out")
        < shown.index("skill_sd 1/3")
    )
    assert [row["skill_share"] for row in small.rows(tmp_path)] == [0, 0, 0]


class Uneven(small.Letters):
    """The second task pays all alike, and the third is broken."""

    def reset(self, task):
        self.task = task.id
        assert task.id != "train2"
        return super().reset(task)

    def step(self, action):
        return agent_rl.Step(done=True) if self.task == "train1" else super().step(action)

    @staticmethod
    def summarize(episodes):
        return {"seen": np.int64(len(episodes))}


def test_a_refill_that_fails_costs_only_its_group(tmp_path):
    settings = {"rollout__refills": 1, "optimizer__minibatches": 2, "env__shuffle": False}
    agent_rl.train(small.config(steps=1, **settings), tmp_path, Uneven)
    assert [(row["episodes"], row["failed"], row["updates"]) for row in small.rows(tmp_path)] == [(8, 4, 2)]


def test_a_broken_task_that_fills_a_step_gives_way_to_the_next(tmp_path):
    agent_rl.train(small.config(steps=3, rollout__tasks=1, env__shuffle=False), tmp_path, Uneven)
    assert [(row["episodes"], row["failed"]) for row in small.rows(tmp_path)] == [(4, 0), (4, 0), (4, 4)]


class Broken(small.Letters):
    broken = False

    def step(self, action):
        assert not self.broken
        return super().step(action)


def test_a_run_stops_when_every_task_breaks(tmp_path, monkeypatch):
    monkeypatch.setattr(Broken, "broken", False)
    monkeypatch.setattr(
        Display, "stage", lambda *_: setattr(Broken, "broken", True) or contextlib.nullcontext()
    )
    with pytest.raises(agent_rl.UsageError, match="All 32 episodes failed"):
        agent_rl.train(small.config(), tmp_path, Broken)


def test_an_environments_summary_may_hold_numpy_numbers(tmp_path):
    config = small.config(
        steps=0, eval__max_test_tasks=1, eval__temperatures=[0], env__train_tasks="split:validation"
    )
    assert [row["seen"] for row in agent_rl.train(config, tmp_path, Uneven)] == [1]


class Growing(small.Letters):
    def expert(self):
        return agent_rl.Action("hello " * (1 + self.number))

    def reset(self, task):
        self.number = int(task.id[-1])
        return super().reset(task)


def test_sft_goes_on_in_the_data_where_the_warm_start_stopped(tmp_path):
    settings = {"method": "sft", "sft__batch_size": 1, "env__shuffle": False, "eval__temperatures": []}
    agent_rl.train(
        small.config(steps=1, warm_start__steps=1, eval__max_test_tasks=1, **settings), tmp_path, Growing
    )
    first, second = (row["action_tokens"] for row in small.rows(tmp_path))
    assert first < second


def test_profile_writes_a_trace(tmp_path):
    assert main(command(tmp_path, profile=True, method="sft")) == 0
    assert list(tmp_path.glob("run/profile/**/*.xplane.pb"))


def test_text_from_a_model_stays_text_on_the_console(capsys):
    message = {"role": "assistant", "content": "[bold]a[/nothing] \x1b[2J"}
    Display().episode("Title", agent_rl.Episode(agent_rl.Task("t"), messages=[message]))
    shown = capsys.readouterr().out
    assert "[bold]a[/nothing]" in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("later", "kinds"),
    [
        ({}, []),
        ({"flat_groups": 1.0}, ["flat"]),
        ({"reward": 0.1}, ["reward"]),
        ({"entropy": 0.01}, ["entropy"]),
        ({"loop_rate": 0.6}, ["loops"]),
        ({"sampler_gap": 0.5}, ["gap"]),
        ({"non_finite_updates": 1}, ["non-finite"]),
    ],
)
def test_each_kind_of_trouble_is_named(later, kinds):
    well = {
        "reward": 0.6,
        "success": 0.4,
        "flat_groups": 0.3,
        "entropy": 1.0,
        "loop_rate": 0.1,
        "non_finite_updates": 0,
    }
    monitor = health.Monitor([well] * 5 + [well | later] * 4)
    assert [kind for kind, _ in monitor.warnings(well | later)] == kinds


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_training_goes_on_past_hanging_raising_and_dying_environments(tmp_path, isolation):
    settings = {"env__name": "tests.training.faulty:Faulty", "env__shuffle": False, "env__timeout": 3}
    settings |= {"rollout__tasks": 15, "rollout__group_size": 2, "rollout__concurrency": 2}
    marked = os.environ | {"ISOLATION": isolation, "RUN": str(tmp_path)}
    result = in_new_process(command(tmp_path, env__isolation=isolation, **settings), env=marked)
    assert result.returncode == 0 and "episodes failed and were left out" in result.stdout, result.stderr
    ends = [
        json.loads(line)["end"] for line in (tmp_path / "run/episodes/skill_sd-train-000001.jsonl").open()
    ]
    assert (
        ends[2:8]
        == ["env_timeout"] * 2 + ["env_error"] * 2 + ["env_error" if isolation == "process" else "done"] * 2
    )
    assert [(row["failed"], row["updates"]) for row in small.rows(tmp_path / "run")] == [
        (30 - ends.count("done"), 1),
        (0, 1),
    ]
    left = [
        p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("RUN") == str(tmp_path)
    ]
    assert not left


@pytest.mark.slow
def test_smollm2_360m_teaches_135m(tmp_path):
    student, teacher = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
    settings = {"method": "opd", "model__name": student, "teacher__model": teacher, "teacher__weight": 1}
    settings |= {"steps": 1, "rollout__tasks": 1, "rollout__group_size": 1, "rollout__max_turns": 1}
    one_device = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    result = in_new_process(command(tmp_path, **settings), env=one_device)
    assert result.returncode == 0, result.stderr
    shutil.rmtree(tmp_path / "run/checkpoints")

    (turn,) = json.loads((tmp_path / "run/episodes/opd-train-000001.jsonl").read_text())["turns"]
    ids, count = turn["context"] + turn["tokens"], len(turn["tokens"])
    p, q = (reference_logprobs(locate(name), ids)[-count:] for name in (student, teacher))
    np.testing.assert_allclose(turn["teacher_gaps"], q - p, atol=1e-3)
    (row,) = small.rows(tmp_path / "run")
    assert row["loss"] == pytest.approx(np.mean(np.exp(q - p) - 1 + p - q), rel=1e-2) and row["updates"] == 1
