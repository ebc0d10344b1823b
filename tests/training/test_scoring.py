"""The trainer and the sampler against transformers."""

import numpy as np
import pytest

import agent_rl
from agent_rl.sampling import Engine, Request
from tests.checkpoints import FAMILIES, reference_logprobs, write_checkpoint
from tests.training.trees import random_model


def sample(model, ids, count):
    sampler = Engine(model.architecture, model.mesh, model.dtype, (), len(ids) + count, 1)
    with sampler.using(model.variables):
        future = sampler.submit(Request(0, ids, count, 1.0, seed=0))
        while not future.done():
            sampler.advance()
    return future.result()


def gaps(folder, model, prompt):
    reply = sample(model, prompt, 12)
    expected = reference_logprobs(folder, prompt + reply.ids)
    trainer = agent_rl.token_logprobs(model, prompt + reply.ids)
    return np.abs(trainer - expected).max(), np.abs(reply.logprobs - expected[-12:]).max()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers_beyond_its_window_and_at_long_positions(family, tmp_path):
    folder = write_checkpoint(tmp_path, family)
    prompt = np.random.default_rng(0).integers(96, size=1500).tolist()
    assert max(gaps(folder, agent_rl.load_model(folder), prompt)) < 1e-4


@pytest.mark.slow
def test_the_real_model_matches_transformers():
    from agent_rl.chat import Chat

    model = agent_rl.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    prompt, _ = Chat.load(model.folder).transcript().prompt([{"role": "user", "content": "Name a river."}])
    found = gaps(model.folder, model, prompt)
    print("Largest gaps of the trainer and the sampler:", found)
    assert max(found) < 1e-3


@pytest.mark.parametrize("ids", [[], [[1, 2]], [1.5, 2], [1, 48], [-1, 2], [1] * 513])
def test_impossible_ids_are_refused(ids):
    with pytest.raises(agent_rl.UsageError, match="ids"):
        agent_rl.token_logprobs(random_model(), ids)


def test_one_id_has_nothing_to_predict():
    assert agent_rl.token_logprobs(random_model(), [3]).shape == (0,)
