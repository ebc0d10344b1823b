"""Each method through the whole loop, with its logged loss recomputed from the stored episodes."""

import json

import numpy as np
import pytest

import agent_rl
from agent_rl import Episode, Step, UsageError
from agent_rl.chat import Chat
from agent_rl.model import export
from tests import small
from tests.model.plain import plain_logprobs

KEEP_ALL = {"records__checkpoint_every": 1, "records__keep_checkpoints": 9}


def train(workdir, env=None, **changes):
    agent_rl.train(small.config(**KEEP_ALL | changes), workdir, env)
    return small.rows(workdir)


def episodes(workdir, step):
    (path,) = workdir.glob(f"episodes/*-train-{step:06d}.jsonl")
    return [Episode.from_record(json.loads(line)) for line in path.read_text().splitlines()]


def logprobs(model, played, hinted=False):
    """Of every action token, with one turn to a row and dense attention."""
    chat, rows, spans = Chat.load(model.folder), [], []
    for episode in played:
        for turn in episode.turns:
            if turn.starts_segment:
                seen = chat.hinted(turn.context, episode.teacher_text if hinted else "")
            else:
                seen = seen + turn.context
            spans.append(slice(len(seen) - 1, len(seen) + len(turn.tokens) - 1))
            seen = seen + turn.tokens
            rows.append(seen + [0] * (160 - len(seen)))
    values = np.asarray(plain_logprobs(model.variables, model.architecture, rows), np.float64)
    return np.concatenate([row[span] for row, span in zip(values, spans, strict=True)])


def per_token(played, value):
    return np.array([value(episode) for episode in played for turn in episode.turns for _ in turn.tokens])


def sampled(played):
    return np.concatenate([turn.logprobs for episode in played for turn in episode.turns])


def k3(p, q):
    return np.exp(q - p) - 1 + p - q


def at(workdir, step):
    return agent_rl.load_model(workdir, step=step)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A run that others start from, so that the weights before their first step are known."""
    workdir = tmp_path_factory.mktemp("base")
    train(workdir, method="sft", steps=3, optimizer__learning_rate=1e-2)
    return workdir


def test_sft_lowers_the_loss_and_trains_the_stop_token(base, tmp_path):
    (row,) = train(tmp_path, method="sft", steps=1, model__name=base, sft__batch_size=6)
    chat, played = Chat.load(base / "model"), []
    for task in small.Letters().tasks("train"):
        transcript, turns = chat.transcript(), []
        messages = [{"role": "user", "content": task.data["text"]}]
        for _ in range(2):
            context, starts = transcript.prompt(messages)
            messages += [{"role": "assistant", "content": "hello"}, {"role": "user", "content": "again"}]
            tokens = transcript.force(messages[-2])
            assert tokens == [*chat.encode_text("hello"), chat.stop_ids[0]]
            turns.append(agent_rl.Turn(context=context, starts_segment=starts, tokens=tokens))
        played.append(Episode(task, turns=turns))
    assert row["loss"] == pytest.approx(-logprobs(at(base, 3), played).mean(), rel=1e-5)
    assert row["loss"] < small.rows(base)[0]["loss"]


def test_the_pad_id_changes_nothing(base, tmp_path):
    rows = []
    for name in ("own", "end"):
        export(at(base, 3), tmp_path / name)
        path = tmp_path / name / "tokenizer_config.json"
        settings = json.loads(path.read_text())
        assert settings["pad_token"] != settings["eos_token"]
        path.write_text(
            json.dumps(settings | {"pad_token": settings["eos_token"]} if name == "end" else settings)
        )
        rows.append(
            train(tmp_path / f"run_{name}", model__name=tmp_path / name, warm_start__steps=1, steps=1)
        )
    assert rows[0] == rows[1]


def test_skill_sd_trains_on_the_sampled_ids_with_a_synchronised_teacher(base, tmp_path):
    first, second = train(tmp_path, model__name=base)
    played, student = episodes(tmp_path, 2), at(tmp_path, 1)
    p, q = logprobs(student, played), logprobs(student, played, hinted=True)
    advantages = agent_rl.advantages.group_relative(np.reshape([e.reward for e in played], (2, 4)))
    assert [episode.advantage for episode in played] == pytest.approx(advantages.ravel())
    expected = np.mean(-per_token(played, lambda e: e.advantage) + 0.1 * k3(p, q))
    assert second["loss"] == pytest.approx(expected, abs=1e-5)
    assert second["teacher_kl"] == pytest.approx(k3(p, q).mean(), rel=1e-3)
    gaps = np.concatenate([turn.teacher_gaps for episode in played for turn in episode.turns])
    np.testing.assert_allclose(gaps, q - p, atol=2e-4)
    np.testing.assert_allclose(sampled(played), p, atol=1e-4)  # The student never saw the skill.
    assert max(first["sampler_gap"], second["sampler_gap"]) < 1e-4
    assert (first["skill_share"], second["skill_share"]) == (0, 1) and "teacher_kl" not in first
    assert second["teacher_lift_interval"][0] < second["teacher_lift"] < second["teacher_lift_interval"][1]

    chat = Chat.load(student.folder)
    replies = [turn.tokens for episode in played for turn in episode.turns]
    assert any(chat.encode_text(chat.decode(ids)) != ids for ids in replies), "no split was non-canonical"
    assert len({tuple(ids) for ids in replies}) > len(replies) / 2


def test_keys_differ_by_step_task_and_sibling_and_a_rerun_repeats_them(base, tmp_path):
    for name in "ab":
        train(tmp_path / name, model__name=base, rollout__tasks=6, rollout__temperature=50, method="grpo")
    first, again = ([*episodes(tmp_path / name, 1), *episodes(tmp_path / name, 2)] for name in "ab")
    replies = [tuple(turn.tokens) for episode in first for turn in episode.turns if turn.truncated]
    assert first == again and len(set(replies)) == len(replies) > 80
    assert sum(len(set(reply)) > 3 for reply in replies) == len(replies)


@pytest.mark.parametrize(("sync_every", "teacher_step"), [(0, 0), (2, 2), (3, 0)])
def test_a_lagging_teacher_has_the_weights_of_its_last_copy(base, tmp_path, sync_every, teacher_step):
    settings = {"teacher__sync_every": sync_every, "optimizer__learning_rate": 1e-2}
    rows, played = (
        train(tmp_path, model__name=base, steps=4 - sync_every % 2, **settings),
        episodes(tmp_path, 3),
    )
    teacher = at(tmp_path, teacher_step) if teacher_step else at(base, 3)
    expected = k3(logprobs(at(tmp_path, 2), played), logprobs(teacher, played, hinted=True)).mean()
    assert rows[2]["teacher_kl"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("sync_every", [0, 1])
def test_when_the_teacher_acts_the_ratio_is_student_over_teacher(base, tmp_path, sync_every):
    rows = train(tmp_path, model__name=base, teacher__acts=True, teacher__sync_every=sync_every)
    played = episodes(tmp_path, 2)
    p = logprobs(at(tmp_path, 1), played)
    q = logprobs(at(tmp_path, 1) if sync_every else at(base, 3), played, hinted=True)
    np.testing.assert_allclose(sampled(played), q, atol=1e-4)
    ratio, advantage = np.exp(p - q), per_token(played, lambda e: e.advantage)
    policy = -np.minimum(ratio * advantage, np.clip(ratio, 0.8, 1.28) * advantage)
    assert rows[1]["loss"] == pytest.approx(np.mean(policy + 0.1 * ratio * k3(p, q)), abs=1e-5)


def test_skills_in_the_students_prompt_are_sampled_and_trained_on_with_no_teacher(base, tmp_path):
    rows, played = train(tmp_path, model__name=base, skills__in_student_prompt=True), episodes(tmp_path, 2)
    assert played[0].teacher_text in Chat.load(base / "model").decode(played[0].turns[0].context)
    assert rows[1]["sampler_gap"] < 1e-4 and "teacher_kl" not in rows[1]


def test_opd_follows_a_frozen_model_and_refuses_another_vocabulary(base, tmp_path):
    settings = {"method": "opd", "teacher__weight": "none", "teacher__model": base}
    rows, played = (
        train(tmp_path / "run", model__scratch__layers=1, **settings),
        episodes(tmp_path / "run", 2),
    )
    expected = k3(logprobs(at(tmp_path / "run", 1), played), logprobs(at(base, 3), played)).mean()
    assert rows[1]["loss"] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(UsageError, match="another vocabulary"):
        train(tmp_path / "other", env__name="desk", **settings)


def test_opsd_shows_the_teacher_the_privileged_text_and_can_be_gated(base, tmp_path):
    (row,) = train(tmp_path, model__name=base, method="opsd", steps=1, teacher__term="gated")
    played = episodes(tmp_path, 1)
    assert all(episode.teacher_text == episode.task.privileged for episode in played)
    gap = logprobs(at(base, 3), played, hinted=True) - logprobs(at(base, 3), played)
    assert row["loss"] == pytest.approx(0.1 * np.mean(gap / (1 + np.exp(-5 * gap))), abs=1e-6)


def test_a_long_skill_is_cut_and_displaces_nothing_and_none_gives_plain_grpo(base, tmp_path):
    long = {
        "key": "letters",
        "success_analysis": "so long " * 2000,
        "mistake_analysis": "",
        "golden_workflow": "",
    }
    (tmp_path / "skills.json").write_text(json.dumps([long]))
    settings = {"model__name": base, "steps": 1, "skills__writer": "none"}
    (row,) = train(tmp_path / "long", skills__file=tmp_path / "skills.json", **settings)
    played, model = episodes(tmp_path / "long", 1), at(base, 3)
    assert 16 < len(Chat.load(model.folder).encode_text(played[0].teacher_text)) <= 32
    assert row["teacher_kl"] == pytest.approx(
        k3(logprobs(model, played), logprobs(model, played, hinted=True)).mean(), rel=1e-3
    )
    (empty,), (grpo,) = (
        train(tmp_path / "none", **settings),
        train(tmp_path / "grpo", method="grpo", **settings),
    )
    assert (empty["loss"], empty["grad_norm"]) == (grpo["loss"], grpo["grad_norm"])


def ranks(rewards):
    return rewards.argsort().argsort()


def test_the_reference_kl_and_a_users_loss_and_advantage_add_up(base, tmp_path):
    rows = train(
        tmp_path,
        model__name=base,
        method="grpo",
        optimizer__learning_rate=1e-2,
        grpo__kl=5,
        grpo__advantage="tests.training.test_methods:ranks",
        losses=["examples.entropy_loss:entropy_bonus"],
    )
    played = episodes(tmp_path, 2)
    assert sorted(episode.advantage for episode in played[:4]) == [0, 1, 2, 3]
    p, reference = logprobs(at(tmp_path, 1), played), logprobs(at(base, 3), played)
    expected = -per_token(played, lambda e: e.advantage) + 5 * k3(p, reference) + 0.01 * p**2
    assert rows[1]["loss"] == pytest.approx(expected.mean(), abs=1e-4)


def test_the_step_advantage_adds_discounted_returns_by_state(base, tmp_path):
    settings = {"grpo__step_weight": 2, "grpo__discount": 0.5, "grpo__advantage": "centered"}
    (row,) = train(tmp_path, model__name=base, method="grpo", steps=1, **settings)
    expected = [
        episode.advantage * (1 + 2 * discount)
        for episode in episodes(tmp_path, 1)
        for turn, discount in zip(episode.turns, (0.5, 1), strict=True)
        for _ in turn.tokens
    ]
    assert row["loss"] == pytest.approx(-np.mean(expected), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sft", "grpo", "opd", "opsd", "skill_sd"])
def test_lora_moves_only_the_adapter_and_its_run_serves_as_a_model(base, tmp_path, method):
    teacher = {}
    if method == "opd":
        train(tmp_path / "teacher", method="sft", steps=1)
        teacher = {"teacher__model": tmp_path / "teacher"}
    train(tmp_path / "lora", model__name=base, model__lora_rank=2, method=method, grpo__kl=0.1, **teacher)
    model = at(tmp_path / "lora", 2)
    np.testing.assert_array_equal(small.flat(model.variables["params"]), small.flat(at(base, 3).variables))
    assert np.abs(small.flat(model.variables["lora"]["layers"]["v_proj"]["b"])).max() > 0
    train(tmp_path / "next", model__name=tmp_path / "lora", steps=1)
    played = episodes(tmp_path / "next", 1)
    np.testing.assert_allclose(sampled(played), logprobs(model, played), atol=1e-4)


@pytest.mark.slow
def test_from_bfloat16_weights_a_rate_of_1e_6_moves_the_norms(base, tmp_path):
    before = agent_rl.load_model(base, "bfloat16")
    export(before, tmp_path / "model")
    settings = {
        "model__name": tmp_path / "model",
        "model__dtype": "bfloat16",
        "optimizer__learning_rate": 1e-6,
    }
    train(tmp_path / "run", method="sft", steps=1, **settings)
    norms = (
        small.flat(model.variables["params"]["final_norm"]) for model in (at(tmp_path / "run", 1), before)
    )
    np.testing.assert_allclose(np.abs(np.subtract(*norms)), 1e-6, rtol=0.2)


class Uneven(small.Letters):
    """Tasks 0 to 2 are flat, and in task 3 any reply of odd length breaks the environment."""

    def reset(self, task):
        self.number = int(task.id[-1])
        return super().reset(task)

    def step(self, action):
        if self.number == 3 and len(action.text) % 2:
            raise OSError("the disk is gone")
        return Step(done=True, reward=0.35) if self.number < 3 else super().step(action)


def test_flat_steps_are_reported_and_failed_episodes_stay_out_of_the_baseline(base, tmp_path, capsys):
    settings = {"model__name": base, "method": "grpo", "env__shuffle": False, "rollout__group_size": 12}
    flat, faulty = train(tmp_path, Uneven, **settings)
    assert (flat["flat_groups"], flat["updates"]) == (1, 0) and flat["sampler_gap"] < 1e-4
    np.testing.assert_array_equal(small.flat(at(tmp_path, 1).variables), small.flat(at(base, 3).variables))
    group = episodes(tmp_path, 2)[12:]
    alive = [episode for episode in group if not episode.failed]
    assert 0 < faulty["failed"] == 12 - len(alive) < 11
    expected = agent_rl.advantages.group_relative([[episode.reward for episode in alive]])[0]
    assert [episode.advantage for episode in alive] == pytest.approx(expected)
    assert faulty["loss"] == pytest.approx(
        -per_token(episodes(tmp_path, 2)[:12] + alive, lambda e: e.advantage).mean(), abs=1e-6
    )
    assert "the disk is gone" in capsys.readouterr().out


@pytest.mark.parametrize(("refills", "tasks"), [(1, "0123"), (5, "01234")])
def test_flat_groups_are_replaced_up_to_a_cap(base, tmp_path, refills, tasks):
    class Steady(Uneven):
        def step(self, action):
            return (Uneven if self.number < 3 else small.Letters).step(self, action)

    (row,) = train(tmp_path, Steady, model__name=base, steps=1, env__shuffle=False, rollout__refills=refills)
    played = episodes(tmp_path, 1)
    assert "".join(episode.task.id[-1] for episode in played[::4]) == tasks
    assert row["loss"] == pytest.approx(-per_token(played[12:], lambda e: e.advantage).mean(), abs=1e-6)


class Endless(small.Letters):
    def step(self, action):
        return Step(f"{len(action.text)} " * 500, completion=len(action.text) / 1000)


@pytest.mark.slow
def test_forty_turns_fit_with_a_window_and_each_trains_on_what_it_saw(base, tmp_path):
    settings = {"model__name": base, "steps": 1, "rollout__max_turns": 40, "rollout__tasks": 1}
    settings |= {"rollout__max_observation_chars": 64, "rollout__max_tokens": 160}
    (row,) = train(tmp_path / "window", Endless, rollout__history_turns=1, **settings)
    played = episodes(tmp_path / "window", 1)
    assert {(len(episode.turns), episode.end) for episode in played} == {(40, "turn_cap")}
    np.testing.assert_allclose(sampled(played), logprobs(at(base, 3), played), atol=1e-4)
    assert row["sampler_gap"] < 1e-4 and row["updates"] == 1

    (row,) = train(tmp_path / "whole", Endless, rollout__capped="mask", **settings)
    assert {episode.end for episode in episodes(tmp_path / "whole", 1)} == {"token_cap"}
    assert row["updates"] == 0


def test_a_stop_string_ends_the_reply(base, tmp_path):
    (row,) = train(tmp_path, model__name=base, steps=1, rollout__stop=["e"], rollout__tasks=6)
    turns = [turn for episode in episodes(tmp_path, 1) for turn in episode.turns]
    chat = Chat.load(base / "model")
    stopped = [turn for turn in turns if turn.tokens[-1] not in chat.stop_ids and not turn.truncated]
    assert stopped and all("e" in chat.decode(turn.tokens) for turn in stopped)
    others = [turn.tokens if turn.truncated else turn.tokens[:-1] for turn in turns if turn not in stopped]
    assert not any("e" in chat.decode(ids) for ids in others)
    assert not any("e" in chat.decode(turn.tokens[:-1]) for turn in stopped) and row["sampler_gap"] < 1e-4


def test_a_negative_lift_is_warned_of(base, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("agent_rl.methods.opd.lift", lambda rewards, gaps: -0.5)
    rows = train(tmp_path, model__name=base)
    assert [row["teacher_lift"] for row in rows] == [None, -0.5]
    assert "The teacher favours the worse episodes" in capsys.readouterr().out
