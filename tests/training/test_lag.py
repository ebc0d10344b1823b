"""Episodes are played by earlier weights, beside an update, and the run is as repeatable as any other."""

import json
import os
import random
import signal
import threading
import time

import jax
import numpy as np
import pytest

import agent_rl
from agent_rl import UsageError, train
from agent_rl.data.runs import EpisodeFile, StoredRun
from agent_rl.learning import programs
from agent_rl.methods.grpo import Grpo
from agent_rl.runs import ahead
from agent_rl.sampling import Engine
from tests import small
from tests.training import pod

HERE = "tests.training.test_lag"
LAGGING = {"steps": 4, "rollout__lag": 1, "env__name": f"{HERE}:Unsteady"}
hooks = {}


class Unsteady(small.Letters):
    def step(self, action):
        hooks.get("step", lambda: None)()
        time.sleep(random.SystemRandom().choice([0, 0, 0.04]))
        return super().step(action)


class Watched(Grpo):
    def collect(self, step):
        hooks.get("collect", lambda _: None)(step)
        self.run.log(collected_for=step)
        return super().collect(step)

    def label(self, groups, step):
        hooks.get("label", lambda _: None)(step)
        self.run.log(labelled_for=step)
        return super().label(groups, step)


WATCHED = LAGGING | {"method": f"{HERE}:Watched"}


@pytest.fixture(autouse=True)
def no_hooks():
    hooks.clear()


def run(workdir, **settings):
    train(small.config(**settings), workdir)
    return small.rows(workdir), small.flat(agent_rl.load_model(workdir, step="last").variables).tobytes()


def played(workdir, stage, step):
    return [episode for _, episode in StoredRun(workdir).episodes(EpisodeFile(stage, "train", step))]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), **WATCHED)


@pytest.mark.parametrize("minibatches", [1, 2])
def test_a_step_is_played_by_the_weights_of_an_earlier_one(tmp_path, minibatches):
    settings = {"rollout__lag": 2, "steps": 5, "optimizer__minibatches": minibatches, "rollout__refills": 1}
    rows, _ = run(tmp_path, **WATCHED | settings, records__checkpoint_every=1, records__keep_checkpoints=5)
    assert [row.get("lag", 0) for row in rows] == [0, 1, 2, 2, 2] and rows[-1]["lag_gap"] > 1e-3
    assert all(row["step"] == row["collected_for"] == row["labelled_for"] for row in rows)
    for step in (4, 5):
        batch = agent_rl.make_batch([played(tmp_path, "watched", step)])
        assert {episode.weights_version for episode in batch.episodes} == {step - 3}
        theirs = agent_rl.score(agent_rl.load_model(tmp_path, step=step - 3), batch, pack_tokens=64)
        np.testing.assert_allclose(batch.sampler_logp, theirs, atol=1e-4)


def old_less_sampler(tokens):
    return jax.numpy.abs(tokens.old_logp - tokens.sampler_logp)


def test_the_old_log_probability_is_that_of_the_weights_that_played(tmp_path):
    rows, _ = run(tmp_path / "term", **WATCHED, losses=[f"{HERE}:old_less_sampler"])
    plain, _ = run(tmp_path / "plain", **WATCHED)
    assert rows[-1]["lag_gap"] > 1e-3 and rows[-1]["loss"] == pytest.approx(plain[-1]["loss"], abs=1e-5)


def test_the_gradient_is_computed_while_an_environment_is_waited_for(tmp_path, monkeypatch, unbroken):
    computed, accumulate, waits = threading.Event(), programs.accumulate, []
    monkeypatch.setattr(programs, "accumulate", lambda *a, **k: (accumulate(*a, **k), computed.set())[0])

    def collect(step):
        computed.clear()
        hooks["step"] = lambda: step > 1 and waits.append(computed.wait(60))

    hooks["collect"] = collect
    assert run(tmp_path, **WATCHED) == unbroken and waits and all(waits)


def fail():
    raise RuntimeError("it broke")


def terminate_and_hang():
    hooks.pop("step", None) and os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(30)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["collect", "label", "signal"])
def test_an_end_on_either_side_saves_the_last_step_and_resumes_exactly(tmp_path, side, unbroken):
    if side == "signal":
        hooks["collect"] = lambda step: step == 4 and hooks.update(step=terminate_and_hang)
    else:  # Step 4 is collected beside the update of step 3.
        hooks[side] = lambda step: step == {"collect": 4, "label": 3}[side] and fail()
    with pytest.raises(SystemExit if side == "signal" else RuntimeError):
        run(tmp_path, **WATCHED)
    assert (tmp_path / "checkpoints/watched-000002/state.json").exists()
    assert not any(thread.name == "update" for thread in threading.enumerate())
    hooks.clear()
    assert run(tmp_path, **WATCHED) == unbroken


def test_the_lag_may_change_on_resuming(tmp_path):
    hooks["label"] = lambda step: step == 3 and fail()
    with pytest.raises(RuntimeError):
        run(tmp_path, **WATCHED)
    hooks.clear()
    rows, _ = run(tmp_path, **WATCHED | {"rollout__lag": 0})
    assert [row.get("lag", 0) for row in rows] == [0, 1, 1, 0]


def test_waiting_episodes_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(ahead, "MAX_STATE_BYTES", 100)
    with pytest.raises(UsageError, match="wait for their update.*Lower rollout.lag"):
        run(tmp_path, **WATCHED)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "skill_sd", "teacher__probe_every": 2, "teacher__sync_every": 2},
        {"method": "opsd", "teacher__acts": True, "grpo__kl": 0.1},
        {"method": "route_sd", "teacher__term": "exact_forward_kl"},
        {"method": "replay", "optimizer__epochs": 2},
        {"method": "examples.branching:Branching"},
    ],
    ids=lambda settings: settings["method"],
)
def test_other_methods_resume_exactly_with_a_lag(tmp_path, settings, monkeypatch):
    whole, apply, calls = run(tmp_path / "whole", **LAGGING | settings), ahead.Ahead.step, []

    def step(self, step, learn):
        calls.append(step)
        return apply(self, step, (lambda _: fail()) if calls == [1, 2, 3] else learn)

    monkeypatch.setattr(ahead.Ahead, "step", step)
    with pytest.raises(RuntimeError, match="it broke"):
        run(tmp_path / "broken", **LAGGING | settings)
    assert run(tmp_path / "broken", **LAGGING | settings) == whole and all(r["updates"] for r in whole[0])


@pytest.mark.slow
def test_sampler_and_trainer_may_have_devices_of_their_own(tmp_path, monkeypatch, unbroken):
    seen, advance, accumulate = {}, Engine.advance, programs.accumulate

    def devices(tree):
        return {device.id for device in jax.tree.leaves(tree)[0].devices()}

    def sample(self, *arguments):
        seen["sampler"] = devices(self._variables)
        return advance(self, *arguments)

    def learn(total, *arguments, **keywords):
        seen["trainer"] = devices(total)
        return accumulate(total, *arguments, **keywords)

    monkeypatch.setattr(Engine, "advance", sample)
    monkeypatch.setattr(programs, "accumulate", learn)
    rows, weights = run(tmp_path, **WATCHED, rollout__devices=4, mesh__tensor=2)
    assert seen == {"trainer": {0, 1, 2, 3}, "sampler": {4, 5, 6, 7}}
    assert [row["reward"] for row in rows] == [row["reward"] for row in unbroken[0]]
    np.testing.assert_allclose(np.frombuffer(weights), np.frombuffer(unbroken[1]), atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout__devices": 8}, "leaves none of a host's 8"),
        ({"rollout__devices": 2, "mesh__tensor": 3}, "multiple of mesh.tensor"),
    ],
)
def test_a_split_that_cannot_be_is_refused(tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        run(tmp_path, **WATCHED, **settings)


@pytest.mark.slow
def test_two_hosts_with_a_lag_stop_together_and_resume_exactly(tmp_path):
    config = small.config_file(tmp_path, **pod.SETTINGS | {"rollout__lag": 1, "eval__max_test_tasks": 0})
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    for workdir, mishap, status in ((whole, {}, 0), (broken, {"raise_in_update": 3}, 1), (broken, {}, 0)):
        ended = pod.train(config, workdir, {}, mishap)
        assert ended[1].status == status and bool(ended[0].status) == bool(status), ended
        if status:
            assert "out of memory" in ended[0].err and "step 2 of skill_sd, which is saved" in ended[0].out
    assert small.rows(broken) == small.rows(whole) and small.rows(whole)[-1]["lag"] == 1
    states = [json.loads((w / "checkpoints/skill_sd-000004/state.json").read_text()) for w in (whole, broken)]
    assert states[0] == states[1]
