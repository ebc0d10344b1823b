"""What a decoder looks like, and how each supported family spells that in `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from agent_rl.errors import UsageError
from agent_rl.model.rope import Rope

NO_WINDOW = 2**30
_MAX_SIZES = {"num_hidden_layers": 1024, "head_dim": 4096}
"""Reading a config takes time in proportion to these. Other sizes need only fit in 32 bits."""

# A config.json may leave out any key that has its family's default value in transformers.
_LLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
    "sliding_window": 4096,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_DEFAULTS = {
    "llama": _LLAMA,
    "mistral": _LLAMA
    | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma3_text": _LLAMA
    | {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window_pattern": 6,
    },
}

# Settings that change the computation when they are present and true.
_UNSUPPORTED = {
    "quantization_config": "quantised weights",
    "num_experts": "a mixture of experts",
    "num_local_experts": "a mixture of experts",
    "attn_logit_softcapping": "soft-capped attention",
    "final_logit_softcapping": "soft-capped logits",
    "use_bidirectional_attention": "bidirectional attention",
    "dual_chunk_attention_config": "dual chunk attention",
    "per_layer_config": "layers of different shapes",
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything about a model but its weights. It is hashable, so it can be a static argument of `jit`."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    # Per layer: a key is visible when `query position - key position < window`.
    windows: tuple[int, ...]
    rope: Rope = Rope()
    # For the layers with a window, where they differ from the others.
    window_rope: Rope | None = None
    # What queries are multiplied by, where that is not `head_dim ** -0.5`.
    query_scale: float | None = None
    norm_epsilon: float = 1e-6
    tied: bool = True
    # The projections that have a bias.
    biased: tuple[str, ...] = ()
    qk_norm: bool = False
    # GELU, scaled embeddings, norms after attention and the MLP too, and norm weights stored less one.
    gemma: bool = False
    lora_rank: int = 0
    lora_alpha: float = 16.0

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        """Reads a Hugging Face `config.json`, and refuses what the decoder would not compute exactly."""
        config = text_config(config)
        family = config.get("model_type")
        for key, feature in _UNSUPPORTED.items():
            if config.get(key):
                raise UsageError(
                    f"The model has {feature} ({key} in config.json), which is not supported. "
                    f"Use a dense, unquantised model of one of these types: {', '.join(_DEFAULTS)}."
                )
        if not isinstance(family, str) or family not in _DEFAULTS:
            raise UsageError(
                f"The model_type {family!r} in config.json is not supported. "
                f"Use a model of one of these types: {', '.join(_DEFAULTS)}."
            )
        try:
            return _read(family, _DEFAULTS[family] | config)
        except UsageError:
            raise
        except KeyError as error:
            raise UsageError(f"config.json lacks the setting {error}. Restore the original file.") from None
        except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise UsageError(
                f"config.json has a malformed value ({error}). Restore the original file."
            ) from None


def has_vision(config: Mapping[str, Any]) -> bool:
    """Whether the decoder is part of a larger model. Gemma 3 from 4B up is published only that way."""
    return config.get("model_type") == "gemma3" and isinstance(config.get("text_config"), dict)


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the decoder alone."""
    if not has_vision(config):
        return dict(config)
    outer = {key: config[key] for key in ("tie_word_embeddings", "quantization_config") if key in config}
    return (
        config["text_config"] | outer | {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    )


def _read(family: str, config: dict[str, Any]) -> Architecture:
    def size(key: str, if_null: int | None = None) -> int:
        value = if_null if config[key] is None else config[key]
        if type(value) is not int or value < 1:
            raise UsageError(f"{key} in config.json is {value!r}. Set it to a positive whole number.")
        if value > (limit := _MAX_SIZES.get(key, 2**31 - 1)):
            raise UsageError(
                f"{key} in config.json is over the limit of {limit:,}. Restore the original file."
            )
        return value

    for key in ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window"):
        if isinstance(config.get(key), str):
            raise UsageError(f"{key} in config.json is {config[key]!r}. Write true or false, without quotes.")
    gemma = family == "gemma3_text"
    key, activation = ("hidden_activation", "gelu_pytorch_tanh") if gemma else ("hidden_act", "silu")
    if config.get(key, activation) != activation:
        raise UsageError(f"{key} {config[key]!r} is not supported. Use a {family} model with {activation!r}.")

    width, heads, context = size("hidden_size"), size("num_attention_heads"), size("max_position_embeddings")
    kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", width // heads)
    if heads % kv_heads or head_dim % 2:
        raise UsageError(
            f"config.json has {heads} heads of size {head_dim} and {kv_heads} key-value heads. Make "
            "num_attention_heads a multiple of num_key_value_heads, and head_dim even."
        )
    layers = size("num_hidden_layers")
    windows = tuple(
        size("sliding_window") if slides else NO_WINDOW for slides in _slides(family, config, layers)
    )
    rope, window_rope = (Rope.from_config(each, head_dim, context) for each in _rope_settings(gemma, config))
    return Architecture(
        vocab_size=size("vocab_size"),
        width=width,
        mlp_width=size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        windows=windows,
        rope=rope,
        window_rope=None if window_rope == rope else window_rope,
        query_scale=config["query_pre_attn_scalar"] ** -0.5 if gemma else None,
        norm_epsilon=float(config["rms_norm_eps"]),
        tied=bool(config["tie_word_embeddings"]),
        biased=_biased(family, config),
        qk_norm=gemma or family == "qwen3",
        gemma=gemma,
    )


def _biased(family: str, config: dict[str, Any]) -> tuple[str, ...]:
    if family == "qwen2":
        return ("q_proj", "k_proj", "v_proj")
    attention = (
        ("q_proj", "k_proj", "v_proj", "o_proj") if config["attention_bias"] and family != "mistral" else ()
    )
    mlp = ("gate_proj", "up_proj", "down_proj") if config["mlp_bias"] and family == "llama" else ()
    return attention + mlp


def _slides(family: str, config: dict[str, Any], layers: int) -> list[bool]:
    """Whether each layer has a sliding window."""
    kinds = config.get("layer_types")
    for kind in kinds or ():
        if kind not in ("full_attention", "sliding_attention"):
            raise UsageError(
                f"The layer type {kind!r} is not supported. Use a model with ordinary attention."
            )
    if kinds and len(kinds) != layers:
        raise UsageError(f"config.json has {len(kinds)} layer_types for {layers} layers. Give one per layer.")
    qwen = family.startswith("qwen")
    if family == "llama" or config["sliding_window"] is None or (qwen and not config["use_sliding_window"]):
        return [False] * layers
    if kinds:
        return [kind == "sliding_attention" for kind in kinds]
    if qwen:
        return [layer >= config["max_window_layers"] for layer in range(layers)]
    if family == "mistral":
        return [True] * layers
    return [(layer + 1) % config["sliding_window_pattern"] != 0 for layer in range(layers)]


def _rope_settings(gemma: bool, config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of full and of sliding layers, from `rope_parameters` or the keys that it replaced."""
    new, old = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    shared = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    by_layer_type = new.keys() & {"full_attention", "sliding_attention"}
    if new and bool(by_layer_type) != gemma:
        raise UsageError(
            "rope_parameters must be given per layer type for Gemma 3, and once for other families. "
            "Restore the original config.json."
        )
    if gemma:
        local = shared | {"rope_theta": config["rope_local_base_freq"]}
        return shared | (new.get("full_attention") or {}) | old, local | (new.get("sliding_attention") or {})
    outer = {key: config[key] for key in ("original_max_position_embeddings",) if key in config}
    return (shared | (old or new) | outer,) * 2
