"""Each supported family: what its `config.json` may leave out, what it must not change, and its layers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from agent_rl.errors import UsageError
from agent_rl.model.kinds import Attention, DeltaNet, Experts, Kind

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
QKV, MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj", "down_proj")
_MAX_SIZES = {"num_hidden_layers": 1024, "head_dim": 4096, "num_experts": 4096}
"""Reading a model takes time in proportion to these. Other sizes need only fit in 32 bits."""


class Settings(dict[str, Any]):
    """A decoder's `config.json`, over its family's defaults."""

    def size(self, key: str, if_null: int | None = None) -> int:
        value = if_null if self[key] is None else self[key]
        if type(value) is not int or value < 1:
            raise UsageError(f"{key} in config.json is {value!r}. Set it to a positive whole number.")
        if value > (limit := _MAX_SIZES.get(key, 2**31 - 1)):
            raise UsageError(
                f"{key} in config.json is over the limit of {limit:,}. Restore the original file."
            )
        return value

    def attention(self, **more: Any) -> Attention:
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", heads)
        head_dim = self.size("head_dim", self.size("hidden_size") // heads)
        if heads % kv_heads or head_dim % 2:
            raise UsageError(
                f"config.json has {heads} heads of size {head_dim} and {kv_heads} key-value heads. Make "
                "num_attention_heads a multiple of num_key_value_heads, and head_dim even."
            )
        return Attention(kv_heads, head_dim, **more)

    def experts(self, active: str, **more: Any) -> Experts:
        if self.size(active) > self.size("num_experts"):
            raise UsageError(f"{active} in config.json is more than num_experts. Restore the original file.")
        return Experts(self["num_experts"], self[active], self.size("moe_intermediate_size"), **more)


@dataclasses.dataclass(frozen=True)
class Family:
    defaults: dict[str, Any]
    """A config may leave out any key that has its default value in transformers."""
    traits: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The fields of `Architecture` that hold for the whole family."""
    only: dict[str, tuple] = dataclasses.field(default_factory=lambda: {"hidden_act": ("silu",)})
    """The values that a setting may have, if it is there."""
    layer_types: tuple[str, ...] = (FULL, SLIDING)
    layer_type: Callable[[Settings, int], str] = lambda settings, layer: FULL
    """A layer's type where `layer_types` is not given."""
    pattern: Callable[[Settings, list[str]], list[Kind]] = lambda settings, types: []
    biases: dict[str, tuple[str, ...]] = dataclasses.field(
        default_factory=lambda: {"attention_bias": (*QKV, "o_proj")}
    )
    """The projections to which each setting gives a bias."""
    rope_by_type: bool = False


def _sparse_layers(settings: Settings, types: list[str]) -> list[Kind]:
    settings = Settings(settings, num_experts=settings.get("num_local_experts", settings["num_experts"]))
    experts = settings.experts("num_experts_per_tok", renormalised=settings["norm_topk_prob"], fused=False)
    attention, step = settings.attention(), settings.size("decoder_sparse_step")
    return [
        Kind(attention, settings.size("intermediate_size"))
        if layer in (settings["mlp_only_layers"] or ()) or (layer + 1) % step
        else Kind(attention, 0, experts)
        for layer in range(len(types))
    ]


def _hybrid_layers(settings: Settings, types: list[str], mixed: bool = False) -> list[Kind]:
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    delta = DeltaNet(*(settings.size(f"linear_{name}") for name in names))
    if delta.value_heads % delta.key_heads or not 2 <= delta.taps <= 16:
        raise UsageError(
            "In config.json, make linear_num_value_heads a multiple of linear_num_key_heads, and "
            "linear_conv_kernel_dim a number from 2 to 16."
        )
    experts = settings.experts("num_experts_per_tok", shared_gate=True) if mixed else None
    width = settings.size("shared_expert_intermediate_size" if experts else "intermediate_size")
    return [Kind(delta if one == LINEAR else settings.attention(gated=True), width, experts) for one in types]


def _two_shapes(settings: Settings, types: list[str]) -> list[Kind]:
    """Sliding and global layers differ in shape, and the last layers may borrow keys and values."""
    if types[-1] != FULL:  # transformers would change it silently.
        raise UsageError(f"The last layer in config.json has the type {types[-1]!r}. Make it {FULL!r}.")
    own = len(types) - (settings["num_kv_shared_layers"] and settings.size("num_kv_shared_layers"))
    if own < 1 or set(types[:own]) != set(types):
        raise UsageError("num_kv_shared_layers in config.json leaves a layer no keys to share. Lower it.")
    if "per_layer_config" in settings:
        changes = {int(layer): change for layer, change in (settings["per_layer_config"] or {}).items()}
    else:
        wide = {"head_dim": settings["global_head_dim"]}
        if settings["attention_k_eq_v"] and settings["num_global_key_value_heads"] is not None:
            wide["num_key_value_heads"] = settings["num_global_key_value_heads"]
        changes = {layer: wide for layer, one in enumerate(types) if one == FULL}
    for key in {key for change in changes.values() for key in change} - {"head_dim", "num_key_value_heads"}:
        raise UsageError(f"{key} in per_layer_config is not supported. Only the heads may differ by layer.")
    shapes = [Settings(settings | changes.get(layer, {})).attention() for layer in range(len(types))]
    if len(set(zip(types, shapes, strict=True))) > len(set(types)):
        raise UsageError("per_layer_config gives layers of one type different heads. Make them alike.")
    experts = settings.experts("top_k_experts", normed=True) if settings.get("enable_moe_block") else None
    return [
        Kind(
            dataclasses.replace(
                shape,
                values_from_keys=settings["attention_k_eq_v"] and one == FULL,
                pool=one,
                borrows=layer >= own,
            ),
            settings.size("intermediate_size")
            * (2 if settings["use_double_wide_mlp"] and layer >= own else 1),
            experts,
        )
        for layer, (one, shape) in enumerate(zip(types, shapes, strict=True))
    ]


def _full_every(key: str, other: str) -> Callable[[Settings, int], str]:
    return lambda settings, layer: other if (layer + 1) % settings[key] else FULL


def _sizes(vocab: int, width: int, mlp: int, layers: int, heads: int, kv: int | None, context: int) -> dict:
    return {
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "max_position_embeddings": context,
        "head_dim": None,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": False,
        "attention_bias": False,
    }


def _with(family: Family, defaults: dict[str, Any], **changes: Any) -> Family:
    return dataclasses.replace(family, defaults=family.defaults | defaults, **changes)


_OPTIONAL_WINDOW = {"sliding_window": 4096, "use_sliding_window": False}
_QWEN2 = Family(
    _sizes(151936, 4096, 22016, 32, 32, 32, 32768) | _OPTIONAL_WINDOW | {"max_window_layers": 28},
    {"biased": QKV},
    layer_type=lambda settings, layer: SLIDING if layer >= settings["max_window_layers"] else FULL,
)
_QWEN3_5 = Family(
    _sizes(248320, 4096, 12288, 32, 16, 4, 32768)
    | {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    {"qk_norm": True, "norm_offset": 1.0},
    {"hidden_act": ("silu",), "output_gate_type": ("silu", "swish"), "mlp_only_layers": (None, [])}
    | {"attn_output_gate": (True,), "norm_topk_prob": (True,)},
    (FULL, LINEAR),
    _full_every("full_attention_interval", LINEAR),
    _hybrid_layers,
)
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA3 = Family(
    _sizes(262208, 2304, 9216, 26, 8, 4, 131072)
    | _GEMMA
    | {"sliding_window": 4096, "sliding_window_pattern": 6}
    | {"rope_theta": 1_000_000.0, "rope_local_base_freq": 10_000.0, "query_pre_attn_scalar": 256},
    {"qk_norm": True, "output_norms": True, "gelu": True, "scaled_embedding": True, "norm_offset": 1.0},
    {"hidden_activation": ("gelu_pytorch_tanh",)},
    layer_type=_full_every("sliding_window_pattern", SLIDING),
    rope_by_type=True,
)
_GEMMA4 = Family(
    _sizes(262144, 2304, 9216, 30, 8, 4, 262144)
    | _GEMMA
    | {"sliding_window": 1024, "final_logit_softcapping": None, "use_bidirectional_attention": None}
    | {"global_head_dim": 512, "num_global_key_value_heads": None, "attention_k_eq_v": False}
    | {"num_kv_shared_layers": 0, "use_double_wide_mlp": False}
    | {
        "rope_parameters": {
            SLIDING: {"rope_theta": 10_000.0},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
        }
    },
    _GEMMA3.traits | {"norm_offset": 0.0, "value_norm": True, "scaled_layers": True, "query_scale": 1.0},
    _GEMMA3.only | {"use_bidirectional_attention": (None, "vision")},
    layer_type=lambda settings, layer: SLIDING if (layer + 1) % 6 else FULL,
    pattern=_two_shapes,
    rope_by_type=True,
)

FAMILIES = {
    "llama": Family(
        _sizes(32000, 4096, 11008, 32, 32, None, 2048) | {"mlp_bias": False},
        biases={"attention_bias": (*QKV, "o_proj"), "mlp_bias": MLP},
    ),
    "mistral": Family(
        _sizes(32000, 4096, 14336, 32, 32, 8, 131072) | {"sliding_window": 4096},
        layer_type=lambda settings, layer: SLIDING,
        biases={},
    ),
    "qwen2": _QWEN2,
    "qwen3": _with(_QWEN2, {"head_dim": 128}, traits={"qk_norm": True}),
    "gemma3_text": _GEMMA3,
    "qwen3_moe": Family(
        _sizes(151936, 2048, 6144, 24, 32, 4, 32768)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        | {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": None}
        | _OPTIONAL_WINDOW,
        {"qk_norm": True},
        layer_type=lambda settings, layer: SLIDING,
        pattern=_sparse_layers,
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _with(
        _QWEN3_5,
        {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256}
        | {"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
        pattern=functools.partial(_hybrid_layers, mixed=True),
    ),
    "gemma4_text": _with(
        _GEMMA4,
        {"max_position_embeddings": 131072, "sliding_window": 512}
        | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144}
        | {"enable_moe_block": False, "num_experts": None},
    ),
    "gemma4_unified_text": _GEMMA4,
}
WRAPPERS = {name.removesuffix("_text"): name for name in FAMILIES if name.endswith("_text")}
"""Models that see or hear, and the type of the decoder in their `text_config`."""
