"""Reading config.json."""

import copy

import numpy as np
import pytest

from agent_rl.errors import UsageError
from agent_rl.model import NO_WINDOW, Architecture
from agent_rl.model.rope import Rope
from tests.checkpoints import FAMILIES, SMALL


def read(family="llama", **settings):
    return Architecture.from_config({"model_type": family, **SMALL, **settings})


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "old",
    [
        {},
        {"rope_theta": 1e6, "rope_scaling": None, "head_dim": 64, "num_hidden_layers": 30},
        {"sliding_window": 512, "max_window_layers": 21, "use_sliding_window": False},
        {"sliding_window": 512, "max_window_layers": 21, "use_sliding_window": True},
        {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 3},
    ],
)
def test_an_old_sparse_config_reads_as_transformers_completes_it(family, old):
    from transformers import AutoConfig

    complete = AutoConfig.for_model(family, **copy.deepcopy(old)).to_dict()
    assert "rope_parameters" in complete
    assert Architecture.from_config({"model_type": family, **old}) == Architecture.from_config(complete)


def test_qwen_has_no_window_unless_it_is_switched_on():
    assert read("qwen2", sliding_window=4, max_window_layers=0).windows == (NO_WINDOW,) * 3


@pytest.mark.parametrize(
    "options",
    [
        {"beta_fast": 16, "beta_slow": 2},
        {"truncate": False},
        {"attention_factor": 0.9},
        {"mscale": 1.0, "mscale_all_dim": 0.7},
    ],
)
def test_yarns_options_give_the_frequencies_of_transformers(options):
    pytest.importorskip("torch")
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    settings = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, **options}
    settings["original_max_position_embeddings"] = 8192
    rope = Rope.from_config(settings, 128, 32768)
    frequencies, amplitude = ROPE_INIT_FUNCTIONS["yarn"](
        AutoConfig.for_model("qwen3", rope_parameters=settings)
    )
    np.testing.assert_allclose(1e6 ** -(np.arange(64) / 64) / rope.slowdown, frequencies, rtol=1e-6)
    assert rope.amplitude == pytest.approx(amplitude)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*llama, mistral, qwen2, qwen3, gemma3_text"),
        ({"model_type": None}, "model_type None"),
        ({"model_type": "qwen3", "num_experts": 128}, "mixture of experts"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3", "text_config": {}, "quantization_config": {"bits": 4}}, "quantised"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope type 'longrope'"),
        ({"rope_parameters": {"full_attention": {}}}, "rope_parameters"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": -2}}, "factor"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"layer_types": ["linear_attention"] * 3}, "'linear_attention'"),
        ({"layer_types": ["full_attention"]}, "1 layer_types for 3 layers"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"rms_norm_eps": "small"}, "malformed"),
    ],
)
def test_what_cannot_be_computed_exactly_is_refused_by_name(settings, named):
    with pytest.raises(UsageError, match=named):
        read(**settings)
