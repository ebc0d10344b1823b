"""Episodes that grow, in a cache that cannot hold them all. Most tests leave the model out."""

import dataclasses

import numpy as np
import pytest

from agent_rl.sampling import Engine, Request, engine
from agent_rl.sampling.admission import Admission
from agent_rl.sampling.pages import Pages
from benchmarks.sampling import play
from tests.sampling.test_sampler import LENGTH, PROMPT, converse, finish, largest_gap
from tests.training.trees import ARCH, mesh_of, random_model

WORK = play.Workload(24, 4, 300, (10, 50), 200, (1500, 3000), 64, 3200)


def played(monkeypatch, work=WORK, cache=16000, delay=2):
    monkeypatch.setattr(play, "_pages_read", lambda *_: 0)  # It would compile for every shape.
    dry = play.DryEngine(ARCH, mesh_of(), "float32", (0, 1), work.max_tokens, work.episodes, cache)
    return dry.play(work, delay)


def prefilled(record):
    return sum(call.tokens for call in record.of(play.Prefill)) / record.new_tokens


@pytest.mark.parametrize(("cache", "delay"), [(16000, 0), (16000, 2), (7000, 4)])
def test_growing_episodes_are_prefilled_once(monkeypatch, cache, delay):
    assert 0.99 < prefilled(played(monkeypatch, cache=cache, delay=delay)) <= 1.05


def test_without_the_forecast_the_same_episodes_evict_each_other(monkeypatch):
    monkeypatch.setattr(Admission, "paused", lambda *_: [])
    assert prefilled(played(monkeypatch)) > 1.1


def test_the_same_calls_give_the_same_batches(monkeypatch):
    assert played(monkeypatch).calls == played(monkeypatch).calls


def test_episodes_that_the_turn_cap_keeps_short_all_play_at_once(monkeypatch):
    work = dataclasses.replace(WORK, max_turns=2)
    assert played(monkeypatch, work).calls == played(monkeypatch, work, cache=24 * 3200).calls


def test_once_episodes_have_ended_early_more_play_at_once(monkeypatch):
    calls = played(monkeypatch, dataclasses.replace(WORK, episodes=96, lengths=(900, 1000))).of(play.Decode)
    assert max(call.live / call.steps for call in calls[len(calls) // 2 :]) > 2 * 16000 / WORK.max_tokens


@pytest.mark.parametrize(("gain", "going"), [(0, 8), (5, 2)])
def test_contexts_that_a_history_window_keeps_short_do_not_pause(gain, going):
    """Each has 20 tokens and may reach 400. The cache holds 1,000."""
    admission = Admission(Pages(101, 10, 80), 400, 0)
    for length in (20 - gain, 20):
        for episode in range(8):
            admission.begin_turn(Request(episode, [episode] * length, 10, 1.0, 0, later_turns=99))
    assert admission.paused({}) == list(range(7, going - 1, -1))


def test_a_long_prompt_that_siblings_share_is_counted_once():
    pages = Pages(101, 10, 200)
    admission, ids = Admission(pages, 1000, 0), np.arange(700, dtype=np.int32)
    for episode in range(4):
        admission.begin_turn(Request(episode, [*ids, 0], 10, 1.0, 0, later_turns=3))
    assert admission.paused(dict.fromkeys(range(4), ids)) == []
    pages.admit(0, ids, 10)
    assert admission.paused(dict.fromkeys(range(1, 4), ids)) == []
    assert admission.paused({episode: ids + episode for episode in range(1, 4)}) == [3, 2, 1]


def test_pausing_changes_no_token_and_a_paused_request_is_not_left_behind_an_idle_episode(monkeypatch):
    """`converse` waits for every reply of a turn, so the older episodes never end before the younger go."""
    monkeypatch.setattr(engine, "_TRUSTED_ON_CPU", 0)
    model, pauses, paused = random_model(), [], Admission.paused
    monkeypatch.setattr(Admission, "paused", lambda *given: pauses.append(paused(*given)) or pauses[-1])
    results = []
    for cache in (LENGTH, None):
        sampler = Engine(ARCH, model.mesh, model.dtype, (1, 2), LENGTH, 8, cache)
        results.append(converse(sampler, model.variables, later_turns=20))
    assert any(pauses) and largest_gap(model.variables, results[0]) < 1e-4
    assert [ids for ids, _, _ in results[0]] == [ids for ids, _, _ in results[1]]


def test_a_request_whose_episode_was_released_is_still_answered():
    model = random_model()
    with Engine(ARCH, model.mesh, model.dtype, (1, 2), LENGTH, 8, LENGTH).using(model.variables) as sampler:
        future = sampler.submit(Request(0, PROMPT, 4, 1.0, 0))
        sampler.release(0)
        (other,) = finish(sampler, [Request(1, PROMPT, 4, 1.0, 0)])
    assert future.result(0).ids == other.ids


def test_an_accelerator_pads_more_than_sixteen_replies_by_less_than_a_quarter():
    rows = {replies: engine.decode_rows(replies, on_cpu=False) for replies in range(1, 257)}
    assert all(replies <= count < max(replies + 4, 1.25 * replies) for replies, count in rows.items())
    assert all(count <= engine.decode_rows(replies) for replies, count in rows.items())
    assert len(set(rows.values())) <= 20
