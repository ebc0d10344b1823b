import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from agent_rl.sampling import Request, Sampler, programs
from agent_rl.sampling.weights import host_mesh
from agent_rl.training import packing, scoring
from agent_rl.training.speed import Meter
from tests.model.plain import plain_logprobs
from tests.training.trees import ARCH, mesh_of, random_model

LENGTH = 128
PROMPT = list(range(5, 42))


def make_sampler(model, stop_ids=(1, 2), cache_tokens=None):
    return Sampler(ARCH, host_mesh(model.mesh), model.dtype, stop_ids, LENGTH, 8, cache_tokens)


def finish(sampler, requests):
    futures = [sampler.submit(request) for request in requests]
    while not all(future.done() for future in futures):
        sampler.advance()
    return [future.result() for future in futures]


def converse(sampler, variables, episodes=6, turns=3, temperature=1.0, seed=0):
    """Each episode's ids, the places of its sampled ones, and their log-probabilities."""
    rng = np.random.default_rng(seed)
    results = [(PROMPT + [n // 3], [], []) for n in range(episodes)]
    with sampler.using(variables):
        for turn in range(turns):
            requests = [
                Request(
                    n, list(ids), int(rng.integers(1, 14)), temperature, 1000 * seed + 10 * n + turn, n // 3
                )
                for n, (ids, _, _) in enumerate(results)
            ]
            for (ids, places, logprobs), sample in zip(results, finish(sampler, requests), strict=True):
                places += range(len(ids), len(ids) + len(sample.ids))
                logprobs += sample.logprobs
                ids += sample.ids + rng.integers(48, size=rng.integers(1, 14)).tolist()
    return results


def largest_gap(variables, results):
    expected = np.asarray(
        plain_logprobs(variables, ARCH, [ids + [0] * (LENGTH - len(ids)) for ids, _, _ in results])
    )
    return max(
        np.abs(row[np.array(places) - 1] - logprobs).max()
        for row, (_, places, logprobs) in zip(expected, results, strict=True)
    )


@pytest.mark.parametrize("mesh", [(1, 1, 1), (1, 2, 2)])
def test_several_turns_match_the_plain_model(mesh):
    model = random_model(mesh_of(*mesh))
    assert largest_gap(random_model().variables, converse(make_sampler(model), model.variables)) < 1e-4


def test_bfloat16_stays_near_float32():
    model = random_model(dtype="bfloat16")
    assert 0 < largest_gap(model.variables, converse(make_sampler(model), model.variables)) < 0.1


@pytest.mark.parametrize("seed", range(4))
def test_more_episodes_than_fit_the_cache_go_through_in_turn(seed):
    model = random_model()
    results = converse(make_sampler(model, cache_tokens=LENGTH), model.variables, seed=seed)
    roomy = converse(make_sampler(model), model.variables, seed=seed)
    assert largest_gap(model.variables, results) < 1e-4
    assert [ids for ids, _, _ in results] == [ids for ids, _, _ in roomy]


def test_the_prompt_and_earlier_turns_are_computed_once():
    model = random_model()
    sampler = make_sampler(model)
    results = converse(sampler, model.variables)
    assert sampler.computed_tokens <= len(PROMPT) + sum(places[-1] - len(PROMPT) for _, places, _ in results)


def test_after_an_update_nothing_of_the_old_cache_is_read():
    old, new = random_model(), random_model(seed=1)
    sampler = make_sampler(old)
    converse(sampler, old.variables)
    assert converse(sampler, new.variables) == converse(make_sampler(new), new.variables)


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.5])
def test_the_trainer_gives_the_samplers_probabilities_at_any_temperature(temperature):
    model = random_model()
    for ids, places, logprobs in converse(make_sampler(model), model.variables, 2, temperature=temperature):
        segment = packing.Segment(np.int32(ids[: places[-1] + 1]), np.array(places), 0)
        scored = scoring.score(model, [segment], len(places), temperature, 128, Meter())
        np.testing.assert_allclose(np.exp(scored - logprobs), 1, atol=1e-4)


def test_greedy_takes_the_likeliest_token():
    model = random_model()
    with make_sampler(model).using(model.variables) as sampler:
        (sample,) = finish(sampler, [Request(0, PROMPT, 1, 0.0, seed=3)])
    options = plain_logprobs(model.variables, ARCH, [[*PROMPT, token] for token in range(48)])[:, -1]
    assert sample.ids == [options.argmax()]


def test_every_stop_id_ends_a_reply_and_only_the_limit_truncates():
    model = random_model()
    with make_sampler(model).using(model.variables) as sampler:
        samples = finish(sampler, [Request(n, PROMPT, 40, 3.0, seed=n) for n in range(24)])
    assert {sample.ids[-1] for sample in samples if not sample.truncated} == {1, 2}
    assert {len(sample.ids) for sample in samples if sample.truncated} == {40}
    assert not any({1, 2} & set(sample.ids[:-1]) for sample in samples)


def test_a_stop_string_ends_the_reply_at_its_token_and_the_next_turn_is_right():
    model = random_model()
    with make_sampler(model).using(model.variables) as sampler:
        (whole,) = finish(sampler, [Request(0, PROMPT, 12, 1.0, seed=0)])
        (cut,) = finish(sampler, [Request(1, PROMPT, 12, 1.0, seed=0, stopped=lambda ids: len(ids) >= 3)])
        ids = [*PROMPT, *cut.ids, 7]
        (then,) = finish(sampler, [Request(1, ids, 1, 1.0, seed=1)])
    assert len(whole.ids) > 3 and cut.ids == whole.ids[:3] and not cut.truncated
    assert largest_gap(model.variables, [(ids + then.ids, [len(ids)], then.logprobs)]) < 1e-4


def test_tokens_are_drawn_with_their_probabilities():
    rng, draws = np.random.default_rng(0), 6000
    logits = np.full(600, -np.inf, np.float32)
    likely = [0, 3, 255, 256, 400, 599]
    logits[likely] = rng.normal(size=6)
    tokens, logprobs = programs.choose(
        jnp.tile(logits, (draws, 1)), jnp.full(draws, 0.7), rng.random((draws, 2), np.float32)
    )
    expected = scipy.special.softmax(np.float64(logits) / 0.7)
    counts = np.bincount(tokens, minlength=600)
    assert counts[likely].sum() == draws
    assert scipy.stats.chisquare(counts[likely], draws * expected[likely]).pvalue > 0.01
    np.testing.assert_allclose(logprobs, np.log(expected[tokens]), atol=1e-5)
