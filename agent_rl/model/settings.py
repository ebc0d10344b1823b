"""From a Hugging Face `config.json` to the fields of an `Architecture`."""

import math
from collections.abc import Mapping
from typing import Any

from agent_rl.errors import UsageError
from agent_rl.model.families import FAMILIES, FULL, SLIDING, WRAPPERS, Family, Settings
from agent_rl.model.kinds import Attention
from agent_rl.model.rope import Rope

NO_WINDOW = 2**30

# Settings that change the computation when they are true, each with a default of the families that have it.
_FEATURES = {
    "quantization_config": ("quantised weights", ""),
    "num_experts": ("a mixture of experts", "num_experts"),
    "num_local_experts": ("a mixture of experts", "decoder_sparse_step"),
    "enable_moe_block": ("a mixture of experts", "enable_moe_block"),
    "attn_logit_softcapping": ("soft-capped attention", ""),
    "final_logit_softcapping": ("soft-capped logits", "final_logit_softcapping"),
    "use_bidirectional_attention": ("bidirectional attention", "use_bidirectional_attention"),
    "dual_chunk_attention_config": ("dual chunk attention", ""),
    "per_layer_config": ("layers of different shapes", "global_head_dim"),
    "hidden_size_per_layer_input": ("an embedding for each layer", "hidden_size_per_layer_input"),
}


def is_wrapped(config: Mapping[str, Any]) -> bool:
    """Whether the decoder is part of a model that also sees or hears."""
    return str(config.get("model_type")) in WRAPPERS and isinstance(config.get("text_config"), dict)


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the decoder alone."""
    if not is_wrapped(config):
        return dict(config)
    outer = {key: config[key] for key in ("tie_word_embeddings", "quantization_config") if key in config}
    return config["text_config"] | outer | {"model_type": WRAPPERS[config["model_type"]]}


def read(config: Mapping[str, Any]) -> dict[str, Any]:
    config = text_config(config)
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise UsageError(
            f"The model_type {name!r} in config.json is not supported. Use a model of one of these types: "
            f"{', '.join(FAMILIES)}; or, with a text_config, {', '.join(WRAPPERS)}."
        )
    family = FAMILIES[name]
    for key, (feature, default) in _FEATURES.items():
        if config.get(key) and default not in family.defaults:
            raise UsageError(
                f"The model has {feature} ({key} in config.json), which is not supported for the type "
                f"{name}. Use a model without that."
            )
    for key, values in family.only.items():
        if config.get(key, values[0]) not in values:
            raise UsageError(
                f"{key} {config[key]!r} is not supported. Use a {name} model with {values[0]!r}."
            )
    for key, value in family.defaults.items():
        if isinstance(value, bool) and isinstance(config.get(key), str):
            raise UsageError(f"{key} in config.json is {config[key]!r}. Write true or false, without quotes.")
    try:
        return _fields(family, Settings(family.defaults | config))
    except UsageError:
        raise
    except KeyError as error:
        raise UsageError(f"config.json lacks the setting {error}. Restore the original file.") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UsageError(f"config.json has a malformed value ({error}). Restore the original file.") from None


def _fields(family: Family, settings: Settings) -> dict[str, Any]:
    size, attention = settings.size, settings.attention()
    types = _layer_types(family, settings)
    pattern = tuple(family.pattern(settings, types))
    heads = {one: kind.mixer for one, kind in zip(types, pattern, strict=False)}
    ropes = []
    for one, each in zip((FULL, SLIDING), _rope_settings(family, settings), strict=True):
        dim = mixer.head_dim if isinstance(mixer := heads.get(one), Attention) else attention.head_dim
        partial = "partial_rotary_factor" in family.defaults
        ropes.append(Rope.from_config(each, dim, size("max_position_embeddings"), partial))
    fields = {
        "vocab_size": size("vocab_size"),
        "width": size("hidden_size"),
        "mlp_width": pattern[0].mlp_width if pattern else size("intermediate_size"),
        "layers": len(types),
        "heads": size("num_attention_heads"),
        "kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "context": size("max_position_embeddings"),
        "windows": tuple(size("sliding_window") if one == SLIDING else NO_WINDOW for one in types),
        "rope": ropes[0],
        "window_rope": None if ropes[1] == ropes[0] else ropes[1],
        "pattern": pattern,
        "norm_epsilon": float(settings["rms_norm_eps"]),
        "tied": bool(settings["tie_word_embeddings"]),
        "biased": tuple(name for key, names in family.biases.items() if settings[key] for name in names),
    }
    if "query_pre_attn_scalar" in family.defaults:
        fields["query_scale"] = settings["query_pre_attn_scalar"] ** -0.5
    if cap := settings.get("final_logit_softcapping"):
        if not 0 < cap < math.inf:
            raise UsageError(f"final_logit_softcapping in config.json is {cap}. Set it to a positive number.")
        fields["logit_cap"] = float(cap)
    if settings.get("hidden_size_per_layer_input"):
        if size("vocab_size_per_layer_input") != size("vocab_size"):
            raise UsageError("vocab_size_per_layer_input in config.json is not vocab_size. Make them equal.")
        fields["layer_input_width"] = size("hidden_size_per_layer_input")
    return fields | family.traits


def _layer_types(family: Family, settings: Settings) -> list[str]:
    types, layers = settings.get("layer_types"), settings.size("num_hidden_layers")
    for one in types or ():
        if one not in family.layer_types:
            raise UsageError(
                f"The layer type {one!r} is not supported. This model's layers may be "
                f"{' or '.join(family.layer_types)}."
            )
    if types and len(types) != layers:
        raise UsageError(f"config.json has {len(types)} layer_types for {layers} layers. Give one per layer.")
    off = "use_sliding_window" in family.defaults and not settings["use_sliding_window"]
    if SLIDING in family.layer_types and (
        off or "sliding_window" not in family.defaults or settings["sliding_window"] is None
    ):
        return [FULL] * layers
    return list(types or (family.layer_type(settings, layer) for layer in range(layers)))


def _rope_settings(family: Family, settings: Settings) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of full and of sliding layers, from `rope_parameters` or the keys that it replaced."""
    new = settings.get("rope_parameters") or family.defaults.get("rope_parameters", {})
    old = settings.get("rope_scaling") or {}
    shared = {key: settings[key] for key in ("rope_theta", "partial_rotary_factor") if settings.get(key)}
    if new and bool(new.keys() & {FULL, SLIDING}) != family.rope_by_type:
        raise UsageError(
            "rope_parameters must be given per layer type for Gemma, and once for other families. "
            "Restore the original config.json."
        )
    if family.rope_by_type:
        local = shared | {"rope_theta": settings.get("rope_local_base_freq", settings["rope_theta"])}
        return shared | (new.get(FULL) or {}) | old, local | (new.get(SLIDING) or {})
    outer = {key: settings[key] for key in ("original_max_position_embeddings",) if key in settings}
    return (shared | (old or new) | outer,) * 2
