"""One description of every weight, which drives initialisation, sharding, loading and export."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from agent_rl.model.architecture import Architecture
from agent_rl.model.kinds import DeltaNet, Kind, Stack

Path = tuple[str, ...]
Variables = dict[str, Any]

# The logical axes of each projection's input and output. These take an adapter.
ADAPTED = {
    "q_proj": ("width", "heads"),
    "k_proj": ("width", "kv_heads"),
    "v_proj": ("width", "kv_heads"),
    "o_proj": ("heads", "width"),
    "gate_proj": ("width", "mlp"),
    "up_proj": ("width", "mlp"),
    "down_proj": ("mlp", "width"),
    "in_proj_qkv": ("width", "heads"),
    "in_proj_z": ("width", "heads"),
    "out_proj": ("heads", "width"),
}
PROJECTIONS = ADAPTED | {
    "in_proj_a": ("width", "few"),
    "in_proj_b": ("width", "few"),
    "router": ("width", "few"),
    "shared_gate": ("width", "few"),
    "per_layer_input_gate": ("width", "few"),
    "per_layer_projection": ("few", "width"),
}
EXPERTS = {"experts_gate": "gate_proj", "experts_up": "up_proj", "experts_down": "down_proj"}

MATRICES = ("kernel", "embedding", "head", "projection")
"""The last names of the `params` that are held in the compute type."""

# The logical axes of every matrix, by the end of its path. Every device holds the other weights whole.
AXES: dict[Path, tuple[str, ...]] = {
    ("embedding",): ("vocab", "width"),
    ("head",): ("vocab", "width"),
    ("projection",): ("few", "width"),
    **{(name, "kernel"): ("layers", *axes) for name, axes in PROJECTIONS.items()},
    **{(name, "kernel"): ("layers", "experts", *ADAPTED[like]) for name, like in EXPERTS.items()},
    **{(name, "a"): ("layers", i, "rank") for name, (i, _) in ADAPTED.items()},
    **{(name, "b"): ("layers", "rank", o) for name, (_, o) in ADAPTED.items()},
}


@dataclasses.dataclass(frozen=True)
class Weight:
    """An array and its name in a Hugging Face checkpoint.

    A name with `{layer}` in it stands for one tensor for each of `layers`, and with `{expert}` for each of
    their experts. Those are stacked here, each transposed.
    """

    shape: tuple[int, ...]
    name: str
    layers: tuple[int, ...] = ()
    start: Any = None
    """Its value in a new model, unless that is random."""

    @property
    def stacked(self) -> int:
        """How many leading axes count tensors."""
        return self.name.count("{")

    @property
    def tensor_names(self) -> list[str]:
        places = itertools.product(self.layers or [0], range(self.shape[1] if self.stacked == 2 else 1))
        return [self.name.format(layer=layer, expert=expert) for layer, expert in places]

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return self.shape[self.stacked :][::-1] if self.stacked else self.shape


def base_weights(arch: Architecture) -> dict[Path, Weight]:
    """The `params` collection. Weight decay spares the names that end in `norm` or `bias`."""
    table, one = (arch.vocab_size, arch.width), 1 - arch.norm_offset
    weights: dict[Path, Weight] = {
        ("embedding",): Weight(table, "model.embed_tokens.weight"),
        ("final_norm",): Weight((arch.width,), "model.norm.weight", start=one),
    }
    if not arch.tied:
        weights["head",] = Weight(table, "lm_head.weight")
    if each := arch.layer_input_width:
        inputs = {
            "embedding": Weight((arch.vocab_size, arch.layers * each), "model.embed_tokens_per_layer.weight"),
            "projection": Weight((arch.layers * each, arch.width), "model.per_layer_model_projection.weight"),
            "norm": Weight((each,), "model.per_layer_projection_norm.weight", start=one),
        }
        weights |= {("layer_inputs", name): weight for name, weight in inputs.items()}

    for stack in arch.stacks:
        for name, (place, shape, start) in _small_weights(arch, stack.kind).items():
            weights[stack.name, name] = _stacked(stack, place, shape, start)
        for name, (place, *sizes) in projections(arch, stack.kind).items():
            weights[stack.name, name, "kernel"] = _stacked(stack, f"{place}.weight", sizes)
            if name in arch.biased:
                weights[stack.name, name, "bias"] = _stacked(stack, f"{place}.bias", sizes[1:], 0)
        if experts := stack.kind.experts:
            block = "experts" if experts.normed else "mlp.experts"
            for name, like in EXPERTS.items():
                sides = (arch.width, experts.width)[:: -1 if like == "down_proj" else 1]
                place = f"{block}.{{expert}}.{like}.weight"
                weights[stack.name, name, "kernel"] = _stacked(stack, place, (experts.count, *sides))
    return weights


def lora_weights(arch: Architecture) -> dict[Path, Weight]:
    """The `lora` collection, under the names that PEFT gives it."""
    weights: dict[Path, Weight] = {}
    for stack in arch.stacks:
        for name, (place, i, o) in projections(arch, stack.kind).items():
            if name in ADAPTED:
                weights[stack.name, name, "a"] = _stacked(
                    stack, f"{place}.lora_A.weight", (i, arch.lora_rank)
                )
                weights[stack.name, name, "b"] = _stacked(
                    stack, f"{place}.lora_B.weight", (arch.lora_rank, o), 0
                )
    return weights


def projections(arch: Architecture, kind: Kind) -> dict[str, tuple[str, int, int]]:
    """A layer's linear maps but for its experts: each one's name in a checkpoint, its inputs and outputs."""
    width, mixer, experts = arch.width, kind.mixer, kind.experts
    if isinstance(mixer, DeltaNet):
        block, values = "linear_attn", mixer.value_heads * mixer.value_dim
        sizes = {"in_proj_qkv": (width, mixer.channels), "in_proj_z": (width, values)}
        sizes |= dict.fromkeys(("in_proj_a", "in_proj_b"), (width, mixer.value_heads))
        sizes["out_proj"] = (values, width)
    else:
        block, queries = "self_attn", arch.heads * mixer.head_dim
        own = () if mixer.borrows else ("k_proj",) if mixer.values_from_keys else ("k_proj", "v_proj")
        sizes = {"q_proj": (width, queries * (1 + mixer.gated))}
        sizes |= dict.fromkeys(own, (width, mixer.kv_heads * mixer.head_dim)) | {"o_proj": (queries, width)}
    found = {name: (f"{block}.{name}", *size) for name, size in sizes.items()}
    if kind.mlp_width:
        block = "mlp.shared_expert" if experts and experts.shared_gate else "mlp"
        found |= {name: (f"{block}.{name}", width, kind.mlp_width) for name in ("gate_proj", "up_proj")}
        found["down_proj"] = (f"{block}.down_proj", kind.mlp_width, width)
    if experts:
        found["router"] = ("router.proj" if experts.normed else "mlp.gate", width, experts.count)
        if experts.shared_gate:
            found["shared_gate"] = ("mlp.shared_expert_gate", width, 1)
    if each := arch.layer_input_width:
        found["per_layer_input_gate"] = ("per_layer_input_gate", width, each)
        found["per_layer_projection"] = ("per_layer_projection", each, width)
    return found


@functools.cache
def active_weights(arch: Architecture) -> int:
    """The entries of the layers' matrices that one token is multiplied by."""
    total = arch.width * arch.layers * arch.layer_input_width
    for kind in arch.kinds:
        total += sum(i * o for _, i, o in projections(arch, kind).values())
        total += 3 * arch.width * kind.experts.width * kind.experts.active if kind.experts else 0
    return total


def _small_weights(arch: Architecture, kind: Kind) -> dict[str, tuple[str, tuple[int, ...], Any]]:
    """A layer's other weights: each one's name in a checkpoint, its shape, and its value in a new model."""
    mixer, experts, one = kind.mixer, kind.experts, 1 - arch.norm_offset
    norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    if arch.output_norms:
        norms["attention_output_norm"] = "post_attention_layernorm"
        norms["mlp_norm"] = "pre_feedforward_layernorm"
        norms["mlp_output_norm"] = "post_feedforward_layernorm"
    if experts and experts.normed:
        norms["shared_output_norm"] = "post_feedforward_layernorm_1"
        norms["experts_norm"] = "pre_feedforward_layernorm_2"
        norms["experts_output_norm"] = "post_feedforward_layernorm_2"
    if arch.layer_input_width:
        norms["layer_input_norm"] = "post_per_layer_input_norm"
    found: dict[str, Any] = {norm: (f"{name}.weight", (arch.width,), one) for norm, name in norms.items()}
    if isinstance(mixer, DeltaNet):
        heads = mixer.value_heads
        found["convolution"] = ("linear_attn.conv1d.weight", (mixer.taps, 1, mixer.channels), None)
        found["decay_bias"] = ("linear_attn.A_log", (heads,), 0)
        # The heads of a new model forget within ten to a thousand tokens.
        found["step_bias"] = ("linear_attn.dt_bias", (heads,), np.log(np.geomspace(1e-3, 0.1, heads)))
        found["state_norm"] = ("linear_attn.norm.weight", (mixer.value_dim,), 1)
    elif arch.qk_norm:
        for norm in ("q_norm",) if mixer.borrows else ("q_norm", "k_norm"):
            found[norm] = (f"self_attn.{norm}.weight", (mixer.head_dim,), one)
    if experts and experts.normed:
        found["router_norm"] = ("router.scale", (arch.width,), one)
        found["routes_norm"] = ("router.per_expert_scale", (experts.count,), 1)
    if arch.scaled_layers:
        found["constant_norm"] = ("layer_scalar", (1,), 1)
    return found


def _stacked(stack: Stack, place: str, shape: Any, start: Any = None) -> Weight:
    return Weight((len(stack.layers), *shape), f"model.layers.{{layer}}.{place}", stack.layers, start)
