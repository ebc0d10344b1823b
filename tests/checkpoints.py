"""Small random checkpoints that transformers writes, and what transformers computes from them."""

import copy
import json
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
_EXPERTS = {"num_experts": 6, "moe_intermediate_size": 16}
_HYBRID = {"head_dim": 16, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12, "num_hidden_layers": 6}
_HYBRID |= {"layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2}
_GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 6, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_LARGE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_SETTINGS |= {
    "qwen3_moe": _EXPERTS | {"num_experts_per_tok": 2, "head_dim": 16, "mlp_only_layers": [0]},
    "qwen3_5_text": _HYBRID | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": _HYBRID
    | _EXPERTS
    | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 24, "num_hidden_layers": 2}
    | {"layer_types": ["linear_attention", "full_attention"]},
    "gemma4_text": _GEMMA4  # As E2B.
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": SMALL["vocab_size"]}
    | {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_unified_text": _LARGE,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
_GEMMA4_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
_GEMMA4_VISION |= {"num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 4}
WRAPPED = {
    "qwen3_5": {"text_config": SMALL | _SETTINGS["qwen3_5_text"], "vision_config": _QWEN_VISION}
    | {"tie_word_embeddings": True},
    "qwen3_5_moe": {"text_config": SMALL | _SETTINGS["qwen3_5_moe_text"], "vision_config": _QWEN_VISION},
    "gemma4": {  # As 26B-A4B.
        "text_config": SMALL
        | _LARGE
        | _EXPERTS
        | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0},
        "vision_config": _GEMMA4_VISION | {"use_clipped_linears": True},
    },
    "gemma4_unified": {
        "text_config": SMALL | _LARGE,
        "vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4, "patch_size": 2},
        "audio_config": {"audio_embed_dim": 8},
    },
}
PATTERNED = ["qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma4_text", "gemma4"]
"""Between them, these have every kind of layer. `OTHER_FORMS` have the same ones, wrapped or not."""
OTHER_FORMS = ["qwen3_5_text", "qwen3_5_moe_text", "gemma4_unified", "gemma4_unified_text"]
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


def _auto_class(family):
    _, transformers = _libraries()
    return (
        transformers.AutoModelForImageTextToText if family in WRAPPED else transformers.AutoModelForCausalLM
    )


def write_checkpoint(folder, family, **config_overrides):
    """Saves a float32 model without a tokenizer, in which every norm weight and bias matters."""
    torch, transformers = _libraries()
    if family == "gemma3":  # Gemma 3 from 4B up: the same decoder beside a vision tower.
        settings = {"text_config": SMALL | _SETTINGS["gemma3_text"], "vision_config": _VISION}
        settings["mm_tokens_per_image"] = 1
    else:
        settings = copy.deepcopy(WRAPPED.get(family) or SMALL | _SETTINGS[family])
    config = transformers.AutoConfig.for_model(family, **settings | config_overrides)
    model = _auto_class(family).from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            # At full strength, six random DeltaNet layers put transformers' own float32 7e-5 off its float64.
            weight.data.copy_(noise * weight.shape[-1] ** -0.5 / (4 if "linear_attn.out" in name else 1))
        elif name.endswith(
            "A_log"
        ):  # From heads that remember a hundred tokens to those that keep one or two.
            weight.data.copy_(torch.linspace(-5, 1, len(weight)))
        else:
            offset = family.startswith(("gemma3", "qwen3_5")) and "linear_attn.norm" not in name
            weight.data.copy_(0.2 * noise + (("norm" in name or "scale" in name) and not offset))
    for name, constant in model.named_buffers():
        if name.endswith("layer_scalar"):
            constant.copy_(0.5 + torch.rand(1, generator=generator))
    model.save_pretrained(folder)
    return pathlib.Path(folder)


def reference_model(folder):
    """The checkpoint in transformers, in float32."""
    torch, _ = _libraries()
    path = pathlib.Path(folder) / "config.json"
    family = path.exists() and json.loads(path.read_bytes())["model_type"]
    return _auto_class(family).from_pretrained(str(folder), dtype=torch.float32, attn_implementation="eager")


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
