"""Small random checkpoints that transformers writes, and what transformers computes from them."""

import pathlib

import numpy as np
import pytest

SMALL = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
_SETTINGS = {
    "llama": {"tie_word_embeddings": False, "rms_norm_eps": 1e-5},
    "mistral": {"sliding_window": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 6,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 24,
    },
}
FAMILIES = list(_SETTINGS)
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}


def _libraries():
    torch = pytest.importorskip("torch", reason="transformers needs torch to act as the reference")
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    return torch, transformers


def write_checkpoint(folder, family, **config_overrides):
    """Saves a float32 model without a tokenizer, in which every norm weight and bias matters."""
    torch, transformers = _libraries()
    if family == "gemma3":  # Gemma 3 from 4B up: the same decoder beside a vision tower.
        settings = {"text_config": SMALL | _SETTINGS["gemma3_text"], "vision_config": _VISION}
        settings["mm_tokens_per_image"] = 1
    else:
        settings = SMALL | _SETTINGS[family]
    config = transformers.AutoConfig.for_model(family, **settings | config_overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 2:
            weight.data.copy_(noise * weight.shape[1] ** -0.5)
        else:
            weight.data.copy_(0.2 * noise + ("norm" in name and "gemma" not in family))
    model.save_pretrained(folder)
    return pathlib.Path(folder)


def reference_model(folder):
    """The checkpoint in transformers, in float32."""
    torch, transformers = _libraries()
    return transformers.AutoModelForCausalLM.from_pretrained(
        str(folder), dtype=torch.float32, attn_implementation="eager"
    )


def torch_logprobs(model, ids, positions=None):
    """The log-probability of each of `ids[1:]` under a transformers model."""
    torch, _ = _libraries()
    ids = torch.tensor(np.asarray(ids), dtype=torch.long)[None]
    positions = None if positions is None else torch.tensor(np.asarray(positions), dtype=torch.long)[None]
    with torch.no_grad():
        logits = model(ids, attention_mask=torch.ones_like(ids), position_ids=positions).logits
    return logits[0, :-1].log_softmax(-1).gather(-1, ids[0, 1:, None])[:, 0].numpy()


def reference_logprobs(folder, ids, positions=None):
    """The log-probability of each of `ids[1:]` under the checkpoint, according to transformers."""
    return torch_logprobs(reference_model(folder), ids, positions)
