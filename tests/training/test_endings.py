"""However a run ends, its last whole step is kept, and resuming gives what an unbroken run does."""

import dataclasses
import json
import os
import signal
import threading
import time

import jax.numpy as jnp
import pytest

from agent_rl import UsageError, train
from agent_rl.commands import main
from agent_rl.learning import programs
from agent_rl.rollout import outages
from agent_rl.runs.loop import Loop
from agent_rl.runs.models import load_model
from agent_rl.runs.saving import Saver
from agent_rl.runs.store import checkpoints
from tests import small

HERE = "tests.training.test_endings"
SETTINGS = {
    "steps": 4,
    "env__name": f"{HERE}:Meddled",
    "env__reward": f"{HERE}:reward",
    "optimizer__minibatches": 2,
    "eval__every": 2,
    "eval__max_validation_tasks": 2,
}
hooks = {}
"""What is called at each place: `train` or `validation` in the environment's step, and `reward`."""


class Meddled(small.Letters):
    def reset(self, task):
        self.task = task
        return super().reset(task)

    def step(self, action):
        hooks.get(self.task.id[:-1], lambda _: None)(self.task)
        return super().step(action)


class RarelySolved(Meddled):
    def step(self, action):
        return dataclasses.replace(super().step(action), success=self.task.id == "train0")


def reward(episode):
    hooks.get("reward", lambda _: None)(episode.task)
    return episode.completion


def down_on_wins(episode):
    return down(episode) if episode.success else 0.0


def not_finite(tokens):
    return tokens.logp * jnp.nan


def down(_):
    raise ConnectionError("it is down")


def sending(number, then_sleep=0):
    def send(*_):
        hooks.clear()
        signal.pthread_kill(threading.main_thread().ident, number)
        time.sleep(then_sleep)

    return send


@pytest.fixture(autouse=True)
def at_step(monkeypatch):
    """`at_step(3, action)` calls it once, as that step begins."""
    hooks.clear()
    monkeypatch.setattr(outages, "_FIRST_PAUSE", 0.01)
    actions, step = {}, Loop.step

    def meddled(loop, stage, mark, monitor):
        actions.pop(mark.step, lambda: None)()
        step(loop, stage, mark, monitor)

    monkeypatch.setattr(Loop, "step", meddled)
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    yield actions.__setitem__
    hooks.clear()
    for number, handler in before.items():
        signal.signal(number, handler)


def config(**changes):
    return small.config(**SETTINGS | changes)


def saved(workdir):
    return max((int(path.parent.name[-6:]) for path in workdir.glob("checkpoints/*/state.json")), default=0)


def outcome(workdir):
    weights = [small.flat(load_model(workdir, step=step).variables).tobytes() for step in ("last", "best")]
    return small.rows(workdir), small.rows(workdir, "evals.jsonl"), weights


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(config(), workdir := tmp_path_factory.mktemp("unbroken"))
    return outcome(workdir)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "place", "step", "ending", "status"),
    [
        (signal.SIGTERM, "reward", 1, SystemExit, 0),
        (signal.SIGHUP, "validation", 2, SystemExit, 129),
        (signal.SIGINT, "train", 1, KeyboardInterrupt, None),
    ],
)
def test_a_signal_ends_a_hung_step_and_saves(
    tmp_path, at_step, unbroken, number, place, step, ending, status
):
    at_step(2, lambda: hooks.update({place: sending(number, then_sleep=10**4 if place == "reward" else 0.5)}))
    with pytest.raises(ending) as raised:
        train(config(), tmp_path)
    assert (saved(tmp_path), getattr(raised.value, "code", None)) == (step, status)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    train(config(), tmp_path)
    assert outcome(tmp_path) == unbroken


def test_an_error_between_two_updates_undoes_the_first(tmp_path, at_step, unbroken, monkeypatch):
    apply, calls = programs.apply, []

    def failing(*arguments, **keywords):
        calls.append(result := apply(*arguments, **keywords))
        if len(calls) == 2:
            raise MemoryError("no room")
        return result

    at_step(4, lambda: monkeypatch.setattr(programs, "apply", failing))
    with pytest.raises(MemoryError):
        train(config(), tmp_path)
    assert saved(tmp_path) == 3
    train(config(), tmp_path)
    assert outcome(tmp_path) == unbroken


@pytest.mark.parametrize("place", ["train", "reward"])
def test_an_outage_that_begins_within_a_step_changes_nothing(tmp_path, at_step, unbroken, capsys, place):
    calls = iter(range(10**6))
    at_step(3, lambda: hooks.update({place: lambda task: 5 <= next(calls) < 30 and down(task)}))
    train(config(), tmp_path)
    said = capsys.readouterr().out
    assert "Waiting up to 300 s" in said and "it is down" in said and "The outage has ended" in said
    assert outcome(tmp_path) == unbroken


def test_a_long_outage_saves_and_stops_but_a_wrong_environment_fails_at_once(tmp_path, at_step, capsys):
    at_step(2, lambda: hooks.update(reward=down))
    with pytest.raises(UsageError, match=r"failed for 0.2 s \(env.outage_seconds\).*it is down"):
        train(config(env__outage_seconds=0.2), tmp_path / "run")
    assert saved(tmp_path / "run") == 1 and "Waiting" in capsys.readouterr().out
    with pytest.raises(UsageError, match="failed for 0.2 s"):  # Resumed too soon.
        train(config(env__outage_seconds=0.2), tmp_path / "run")
    assert "Waiting" in capsys.readouterr().out
    with pytest.raises(UsageError, match="episodes failed.*it is down"):
        train(config(), tmp_path / "wrong")
    assert "Waiting" not in capsys.readouterr().out


def test_a_validation_that_breaks_is_reported_and_training_goes_on(tmp_path, at_step, unbroken, capsys):
    at_step(2, lambda: hooks.update(validation=down))
    at_step(3, hooks.clear)
    train(config(), tmp_path)
    assert "Validation at step 2 failed; training goes on. All 2 episodes failed" in capsys.readouterr().out
    assert outcome(tmp_path)[:2] == (unbroken[0], unbroken[1][1:])


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["the gradient is not finite", "episodes failed", "solved its task"])
def test_a_run_that_learns_nothing_saves_and_stops_with_its_own_status(tmp_path, at_step, capsys, cause):
    changes = {"steps": 9, "give_up_after": 2, "rollout__tasks": 6, "eval__max_validation_tasks": 0}
    if "gradient" in cause:
        changes["losses"] = [f"{HERE}:not_finite"]
    elif "solved" in cause:
        changes["env__reward"], changes["env__name"] = f"{HERE}:down_on_wins", f"{HERE}:RarelySolved"
    else:
        at_step(1, lambda: hooks.update(train=lambda task: task.id > "train1" and down(task)))
    file = small.config_file(tmp_path, **SETTINGS | changes)
    assert main(["train", f"--config={file}", f"--workdir={tmp_path / 'run'}"]) == 3
    assert saved(tmp_path / "run") == 2 and cause in capsys.readouterr().err


def test_training_goes_on_during_a_save_and_its_failure_is_noticed(tmp_path, at_step, monkeypatch):
    third_step = threading.Event()

    def slow_and_full(path, state):
        assert third_step.wait(60), "the save held training up"
        raise OSError("No space left on device")

    monkeypatch.setattr(checkpoints, "_write_state", slow_and_full)
    at_step(3, third_step.set)
    with pytest.raises(UsageError, match="Cannot write.*No space left"):
        train(config(), tmp_path)
    assert third_step.is_set() and not os.listdir(tmp_path / "checkpoints")


def test_a_best_checkpoint_whose_save_failed_is_not_relied_on(tmp_path, monkeypatch):
    third_step, write = threading.Event(), checkpoints._write_state

    def failing_once(path, state):
        monkeypatch.setattr(checkpoints, "_write_state", write)
        third_step.wait(60)
        raise OSError("Try again")

    def settle_late(saver, wait):
        """As on an accelerator, where an update does not wait for the files."""
        if len(small.rows(tmp_path)) == 3:
            third_step.set()
            settle(saver, wait=True)

    settle = Saver.settle
    monkeypatch.setattr(Saver, "settle", settle_late)
    monkeypatch.setattr(checkpoints, "_write_state", failing_once)
    with pytest.raises(UsageError, match="Try again"):
        train(config(steps=9, eval__every=2), tmp_path)
    assert outcome(tmp_path)[2][0] == outcome(tmp_path)[2][1] and saved(tmp_path) == 3


def test_the_end_of_the_warm_start_keeps_no_optimiser_even_if_it_was_stopped(tmp_path, at_step):
    at_step(2, lambda: hooks.update(validation=sending(signal.SIGTERM, then_sleep=0.5)))
    with pytest.raises(SystemExit):
        train(config(steps=1, warm_start__steps=2), tmp_path)
    train(config(steps=1, warm_start__steps=2), tmp_path)
    states = {
        path.parent.name: json.loads(path.read_text()) for path in tmp_path.glob("checkpoints/*/state.json")
    }
    assert {name: [*state["checksums"]] for name, state in states.items()} == {
        "warm_start-000002": ["trainable"],
        "skill_sd-000001": ["trainable", "optimizer"],
    }
    assert [row["stage"] for row in small.rows(tmp_path, "evals.jsonl")] == ["warm_start", "skill_sd"]
