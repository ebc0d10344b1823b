import jax
import numpy as np
import pytest
import scipy.special

from agent_rl.cutoffs import NO_CUTOFFS, Cutoffs
from agent_rl.sampling import Request, programs
from agent_rl.sampling.draws import choose
from tests.sampling.test_sampler import PROMPT, finish, make_sampler
from tests.training.trees import mesh_of, random_model

CUTOFFS = [
    *(Cutoffs(top_k=k) for k in (0, 1, 20, 10_000)),
    *(Cutoffs(top_p=p) for p in (0, 0.3, 0.95)),
    *(Cutoffs(min_p=p) for p in (0.05, 1)),
    Cutoffs(20, 0.8),
    Cutoffs(64, 0.95, 0.1),
]


def drawn(logits, temperature, cutoffs, uniforms):
    rows = len(uniforms)
    cutoffs = cutoffs and np.tile(np.float32(cutoffs), (rows, 1))
    logits, temperature = np.tile(logits, (rows, 1)), np.full(rows, temperature, np.float32)
    return jax.device_get(jax.jit(choose)(logits, temperature, uniforms, cutoffs))


@pytest.mark.parametrize("cutoffs", CUTOFFS, ids=str)
def test_the_draws_are_those_from_the_tokens_that_a_sort_keeps(cutoffs):
    rng = np.random.default_rng(0)
    logits, uniforms = 2 * rng.standard_normal(600, np.float32), rng.random((500, 2), np.float32)
    chances = scipy.special.softmax(np.float64(logits) / 0.7)
    kept = np.argsort(-chances)[: cutoffs.top_k or None]
    kept = kept[: 1 + np.searchsorted(np.cumsum(chances[kept]), cutoffs.top_p * chances[kept].sum())]
    kept = kept[chances[kept] >= cutoffs.min_p * chances.max()]
    cut = np.where(np.isin(np.arange(600), kept), logits, -np.inf)
    tokens, logprobs = drawn(logits, 0.7, cutoffs, uniforms)
    np.testing.assert_array_equal(tokens, drawn(cut, 0.7, None, uniforms)[0])
    np.testing.assert_allclose(logprobs, np.log(chances[tokens]), atol=1e-5)


@pytest.mark.parametrize("cutoffs", [Cutoffs(top_k=2), Cutoffs(top_p=0.5)], ids=str)
def test_tokens_that_tie_at_the_threshold_all_stay(cutoffs):
    logits, uniforms = np.full(600, -9, np.float32), np.random.default_rng(0).random((500, 2), np.float32)
    logits[[3, 300, 599, 7]] = 1, 0.5, 0.5, 0.4999
    assert set(drawn(logits, 1.0, cutoffs, uniforms)[0]) == {3, 300, 599}


def test_a_request_has_its_own_cutoffs_and_the_others_draw_as_without_them(monkeypatch):
    model, decode, paid = random_model(mesh_of(1, 1, 2)), programs.decode, []

    def watched(variables, cache, rows, *args, **kwargs):
        paid.append(rows.cutoffs is not None)
        return decode(variables, cache, rows, *args, **kwargs)

    def sampled(temperature, cutoffs):
        with make_sampler(model).using(model.variables) as sampler:
            first = Request(0, PROMPT, 12, temperature, 0, cutoffs=cutoffs)
            return [sample.ids for sample in finish(sampler, [first, Request(1, PROMPT, 12, 2.0, 0)])]

    monkeypatch.setattr(programs, "decode", watched)
    greedy, free = sampled(0.0, NO_CUTOFFS)
    assert greedy != free and not any(paid)
    assert sampled(2.0, Cutoffs(top_k=1)) == [greedy, free]
