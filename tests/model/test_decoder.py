"""The decoder against transformers."""

import dataclasses

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from agent_rl.chat import Chat
from agent_rl.errors import UsageError
from agent_rl.model import NO_WINDOW, init_lora, load_pretrained, locate
from agent_rl.model.weights import base_weights
from tests.checkpoints import FAMILIES, reference_logprobs, reference_model, write_checkpoint
from tests.model.helpers import IDS, assert_close, edit_config, score, score_folder, with_lora
from tests.model.plain import plain_logprobs

FAR = 130_000 + np.arange(len(IDS))
# As Llama 3.1, Gemma 3 and Qwen's model cards set them.
SCALINGS = {
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "linear": {"factor": 8.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 32768},
}


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])
def test_each_family_matches_transformers_near_and_far(family, checkpoint_of):
    folder = checkpoint_of(family)
    for positions in (None, FAR):
        assert_close(score_folder(folder, positions), reference_logprobs(folder, IDS, positions))


@pytest.mark.parametrize(
    ("family", "windows"),
    [("mistral", (6, 6, 6)), ("qwen2", (NO_WINDOW, 6, 6)), ("gemma3_text", (6, NO_WINDOW, 6))],
)
def test_the_checkpoints_reach_beyond_their_windows(family, windows, checkpoint_of):
    assert load_pretrained(checkpoint_of(family)).architecture.windows == windows
    assert len(IDS) > 3 * 6


def test_optional_biases_match_transformers(tmp_path):
    folder = write_checkpoint(tmp_path, "llama", attention_bias=True, mlp_bias=True, num_key_value_heads=4)
    assert_close(score_folder(folder), reference_logprobs(folder, IDS))


@pytest.mark.parametrize(
    ("family", "kind", "base"), [("llama", "llama3", 5e5), ("llama", "linear", 1e4), ("qwen3", "yarn", 1e6)]
)
def test_rope_scaling_matches_transformers_at_long_positions_in_every_spelling(family, kind, base, tmp_path):
    folder = write_checkpoint(tmp_path, family, head_dim=128, max_position_embeddings=131072)
    spellings = [
        {"rope_parameters": {"rope_type": kind, "rope_theta": base, **SCALINGS[kind]}},
        {"rope_theta": base, "rope_scaling": {"rope_type": kind, **SCALINGS[kind]}},
        {"rope_theta": base, "rope_scaling": {"type": kind, **SCALINGS[kind]}},
    ]
    # Distant keys make the slow pairs matter, which are the ones that scaling changes.
    spread = np.arange(len(IDS)) * 5600
    for spelling in spellings:
        edit_config(folder, without=["rope_parameters"], **spelling)
        expected = reference_logprobs(folder, IDS, spread)
        assert_close(score_folder(folder, spread), expected)
    edit_config(folder, rope_scaling=None)
    assert np.abs(reference_logprobs(folder, IDS, spread) - expected).max() > 0.01


def test_gemma_scales_only_its_full_layers_in_both_spellings(copy_of):
    folder = copy_of("gemma3_text")
    full = {"rope_type": "linear", "factor": 8.0}
    new = {
        "full_attention": full | {"rope_theta": 2e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    }
    edit_config(folder, rope_parameters=new)
    expected = reference_logprobs(folder, IDS)
    assert_close(score_folder(folder), expected)
    old = {
        "rope_theta": 2e5,
        "rope_local_base_freq": 500.0,
        "rope_scaling": full,
        "sliding_window_pattern": 2,
    }
    edit_config(folder, without=["rope_parameters", "layer_types"], **old)
    assert_close(reference_logprobs(folder, IDS), expected, 0)
    assert_close(score_folder(folder), expected)


@pytest.mark.parametrize("remat", ["full", "products"])
def test_gradients_match_torch(remat, checkpoint_of):
    import torch

    model, reference = load_pretrained(checkpoint_of("qwen3")), reference_model(checkpoint_of("qwen3"))
    reference(torch.tensor(IDS)[None], labels=torch.tensor(IDS)[None]).loss.backward()
    expected = {name: weight.grad.numpy() for name, weight in reference.named_parameters()}
    loss = jax.grad(lambda variables: -plain_logprobs(variables, model.architecture, IDS, remat=remat).mean())
    gradients = flatten_dict(jax.jit(loss)(model.variables)["params"])
    for path, weight in base_weights(model.architecture).items():
        tensors = [expected[name] for name in weight.tensor_names]
        assert_close(
            gradients[path], np.stack([t.T for t in tensors]) if weight.stacked else tensors[0], 1e-5
        )


def test_bfloat16_products_round_but_stay_close(checkpoint_of):
    model = load_pretrained(checkpoint_of("llama"))
    assert 1e-4 < np.abs(score(model, dtype="bfloat16") - score(model)).max() < 0.1


def test_a_new_adapter_changes_nothing_and_without_one_the_base_remains(checkpoint_of):
    base = load_pretrained(checkpoint_of("qwen3"))
    trained = with_lora(base)
    assert_close(score(with_lora(base, trained=False)), score(base), 1e-6)
    assert np.abs(score(trained) - score(base)).max() > 0.1
    assert_close(score(dataclasses.replace(trained, variables=base.variables)), score(base), 0)
    with pytest.raises(UsageError, match="rank is 0"):
        init_lora(base.architecture, jax.random.key(0), base.mesh)


@pytest.mark.slow
def test_the_real_smollm2_matches_transformers():
    try:
        folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except UsageError as error:
        pytest.skip(str(error))
    transcript = Chat.load(folder).transcript()
    transcript.prompt([{"role": "user", "content": "Order 1207 arrived broken. What can you do for Zoë?"}])
    transcript.force({"role": "assistant", "content": "I am sorry. I can refund it, or send another. " * 8})
    model = load_pretrained(folder)
    ours = plain_logprobs(model.variables, model.architecture, transcript.ids)
    assert_close(ours, reference_logprobs(folder, transcript.ids), 1e-3)
