"""The low-level API: sample, make a batch, score, update, save and export, with no config."""

import dataclasses
import os
import pathlib
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import agent_rl
from agent_rl import Sampler, UsageError, advantages, losses, roll_out
from agent_rl.chat import Chat
from agent_rl.learning.speed import meter
from agent_rl.model import shardings
from tests import small
from tests.chat.families import FAMILIES, make_folder
from tests.model.plain import plain_logprobs
from tests.training.trees import mesh_of, plain_rows

ROOT = pathlib.Path(__file__).parents[2]
TASKS = small.Letters().tasks("train")[:3]
LIMITS = {"max_tokens": 128, "max_reply_tokens": 6, "concurrency": 8}
SMALL = {"pack_tokens": 256, "remat": "none"}
GRPO = losses.Mixture()


@pytest.fixture(scope="module")
def model():
    return agent_rl.new_model(["train 0 again"], width=16, mlp_width=32, layers=1)


@pytest.fixture(scope="module")
def groups(model):
    return roll_out(Sampler(model, **LIMITS), small.Letters, TASKS, group_size=[4, 2, 3])


@pytest.fixture(scope="module")
def batch(groups):
    return agent_rl.make_batch(groups, advantages.centered)


def plain(model, ids, count):
    """Of the last `count` ids, alone in their row."""
    return agent_rl.token_logprobs(model, ids)[-count:]


def test_groups_of_different_sizes_each_have_their_own_baseline(groups, batch):
    assert [len(group) for group in batch.groups] == [4, 2, 3]
    for group in batch.groups:
        rewards = np.array([episode.reward for episode in group])
        assert [episode.advantage for episode in group] == pytest.approx(rewards - rewards.mean())
    assert all(episode.advantage is None for group in groups for episode in group)


def test_a_batch_cannot_be_changed_and_names_a_wrong_signal(batch):
    with pytest.raises(ValueError, match="read-only"):
        batch.advantage[0] = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        batch.temperature = 2
    assert not batch.replace(advantage=np.zeros(batch.length)).advantage.any() and batch.advantage.any()
    with pytest.raises(UsageError, match="Did you mean 'teacher_logp'"):
        batch.replace(teacher=np.zeros(batch.length))
    with pytest.raises(UsageError, match="per_token"):
        batch.replace(advantage=np.zeros(len(batch.episodes)))


def test_scores_are_the_samplers_own_at_its_temperature(model):
    batch = agent_rl.make_batch(roll_out(Sampler(model, **LIMITS), small.Letters, TASKS, temperature=0.6))
    np.testing.assert_allclose(agent_rl.score(model, batch, pack_tokens=256), batch.sampler_logp, atol=1e-4)


def test_each_turn_sees_only_its_own_context_and_the_history_is_computed_once(model, groups):
    batch, chat, (first, second) = agent_rl.make_batch([groups[0][:1]]), model.chat, groups[0][0].turns
    meter.restart()
    scores = agent_rl.score(model, batch, context=lambda _, turn: f"note {turn}", pack_tokens=256)
    computed, history = meter._tokens, first.context + first.tokens + second.context
    notes = [chat.encode_text(f"\n\nnote {turn}") + first.context[-2:] for turn in range(2)]
    expected = [
        plain(model, first.context[:-2] + notes[0] + first.tokens, len(first.tokens)),
        plain(model, history[:-2] + notes[1] + second.tokens, len(second.tokens)),
    ]
    np.testing.assert_allclose(scores, np.concatenate(expected), atol=1e-5)
    assert computed == len(history) - 2 + sum(map(len, notes)) + batch.length - 2

    other = [{"role": "user", "content": "else"}]
    scores = agent_rl.score(model, batch, context=lambda _, turn: other if turn else None, pack_tokens=256)
    assert np.isnan(scores[: len(first.tokens)]).all()
    ids = chat.transcript().prompt(other)[0] + second.tokens
    np.testing.assert_allclose(scores[len(first.tokens) :], plain(model, ids, len(second.tokens)), atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_note_lands_where_the_template_would_put_it(tmp_path, family):
    chat = Chat.load(make_folder(family, tmp_path))

    def prompt(text):
        turns = [("user", "Hi"), ("assistant", "Yes"), ("user", text)]
        return chat.transcript().prompt([{"role": role, "content": words} for role, words in turns])[0]

    assert chat.decode(chat.noted(prompt("Look"), "Mind")) == chat.decode(prompt("Look\n\nMind"))


def squared(tokens):
    return tokens.extra["weight"] * tokens.logp**2


@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 2, 2)])
def test_any_loss_and_optimiser_take_the_step_of_the_plain_gradient(model, batch, sizes):
    mesh, weight = mesh_of(*sizes), np.linspace(-1, 2, batch.length)
    variables = jax.device_put(model.variables, shardings(model.variables, mesh, "training"))
    state = agent_rl.init(dataclasses.replace(model, mesh=mesh, variables=variables), optax.sgd(0.5))
    state, metrics = agent_rl.update(state, batch.replace(extra={"weight": weight}), squared, **SMALL)
    rows, masks = plain_rows(batch.episodes)

    def expected(variables):
        return (weight * plain_logprobs(variables, model.architecture, rows)[masks] ** 2).mean()

    value, gradient = jax.jit(jax.value_and_grad(expected))(model.variables)
    assert metrics["loss"] == pytest.approx(float(value), rel=1e-4)
    moved = small.flat(state.model.variables) - small.flat(model.variables)
    np.testing.assert_allclose(moved, -0.5 * small.flat(gradient), atol=1e-4)


def test_a_sampler_keeps_its_weights_through_an_update_and_episodes_say_which(model, batch):
    old = agent_rl.init(model, optax.sgd(5.0))
    sampler, kept = Sampler(old, **LIMITS), old.snapshot()

    def played():
        return roll_out(sampler, small.Letters, TASKS[:1], seed=3)[0][0]

    before = played()
    new, _ = agent_rl.update(old, batch, GRPO, **SMALL)
    assert played() == before and before.weights_version == 0
    sampler.set_weights(new)
    assert played().weights_version == 1 and played().turns != before.turns
    np.testing.assert_array_equal(small.flat(kept.variables), small.flat(model.variables))
    with pytest.raises(UsageError, match="state.snapshot"):
        agent_rl.score(old.model, batch)
    sampler.release()
    with pytest.raises(UsageError, match="set_weights"):
        played()


@pytest.mark.parametrize(("optimizer", "rank"), [(optax.adafactor(1e-2), 0), (optax.sgd(1.0), 2)])
def test_a_restored_state_goes_on_alike_and_exports_its_policy(model, batch, tmp_path, optimizer, rank):
    state, _ = agent_rl.update(agent_rl.init(model, optimizer, lora_rank=rank), batch, GRPO, **SMALL)
    agent_rl.save(state, tmp_path)
    with pytest.raises(UsageError, match="holds version 1 already"):
        agent_rl.save(state, tmp_path)
    restored = agent_rl.restore(agent_rl.init(model, optimizer, lora_rank=rank), tmp_path)
    one, other = (agent_rl.update(start, batch, GRPO, **SMALL)[0] for start in (state, restored))
    assert other.version == 2
    np.testing.assert_array_equal(small.flat(one.model.variables), small.flat(other.model.variables))
    agent_rl.export(one.model, tmp_path / "out")
    ids, exported = [2, 7, 200, 9], agent_rl.load_model(tmp_path / "out")
    np.testing.assert_allclose(plain(exported, ids, 3), plain(one.model, ids, 3), atol=1e-5)
    assert np.abs(plain(exported, ids, 3) - plain(model, ids, 3)).max() > 1e-4


def test_a_recorded_episode_trains_once_it_has_tokens(model):
    messages = [{"role": "user", "content": "train"}, {"role": "assistant", "content": "again"}]
    recorded = agent_rl.Episode(TASKS[0], messages=messages, turns=[agent_rl.Turn()], temperature=0.7)
    with pytest.raises(UsageError, match="agent_rl.tokenize"):
        agent_rl.make_batch([[recorded]])
    batch = agent_rl.make_batch([[agent_rl.tokenize(model, recorded)]])
    assert batch.temperature == 1 and model.chat.decode(batch.episodes[0].turns[0].tokens) == "again<|end|>"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, groups: agent_rl.make_batch(groups[0]), "list of groups"),
        (lambda model, groups: agent_rl.init(model, optax.adam), "one of optax's"),
        (lambda model, groups: Sampler(model, max_token=5), "Did you mean 'max_tokens'"),
        (lambda model, groups: roll_out(Sampler(model), small.Letters, [{}]), "agent_rl.Task"),
        (lambda model, groups: roll_out(Sampler(model), small.Letters, TASKS, hints="abc"), "hint_tokens"),
    ],
)
def test_a_wrong_call_names_its_cause(model, groups, call, message):
    with pytest.raises(UsageError, match=message):
        call(model, groups)


@pytest.mark.parametrize("name", ["own_loop", "branching", "turn_hints"])
def test_the_examples_are_short(name):
    assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) <= 70


@pytest.mark.slow
def test_the_example_learns_from_any_folder(tmp_path):
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, ROOT / "examples/own_loop.py"]
    said = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
    before, after = map(int, re.findall(r"Success \w+: (\d+)%", said))
    assert after >= before + 25 and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_two_hosts_run_the_loop_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        pod = {"AGENT_RL_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}", "AGENT_RL_HOST_COUNT": "2"}
    hosts = [("one", {"JAX_NUM_CPU_DEVICES": "2"})]
    hosts += [("two", pod | {"AGENT_RL_HOST_INDEX": str(n), "JAX_NUM_CPU_DEVICES": "1"}) for n in range(2)]
    command = [sys.executable, "-m", "tests.training.own_host"]
    started = [
        subprocess.Popen([*command, tmp_path / name], env=os.environ | more, cwd=ROOT) for name, more in hosts
    ]
    try:
        assert [process.wait(400) for process in started] == [0] * 3
    finally:
        for process in started:
            process.kill()
    one, two = (agent_rl.load_model(tmp_path / name / "export").variables for name in ("one", "two"))
    np.testing.assert_allclose(small.flat(one), small.flat(two), atol=1e-5)
