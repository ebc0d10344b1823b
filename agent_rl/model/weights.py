"""One description of every weight, which drives initialisation, sharding, loading and export."""

import dataclasses
from typing import Any

from agent_rl.model.architecture import Architecture

Path = tuple[str, ...]
Variables = dict[str, Any]

# Each projection's block in a checkpoint, and the logical axes of its input and output.
PROJECTIONS = {
    "q_proj": ("self_attn", "width", "heads"),
    "k_proj": ("self_attn", "width", "kv_heads"),
    "v_proj": ("self_attn", "width", "kv_heads"),
    "o_proj": ("self_attn", "heads", "width"),
    "gate_proj": ("mlp", "width", "mlp"),
    "up_proj": ("mlp", "width", "mlp"),
    "down_proj": ("mlp", "mlp", "width"),
}

MATRICES = ("kernel", "embedding", "head")
"""The last names of the `params` that are held in the compute type."""

# The logical axes of every matrix. The other weights are small vectors, which every device holds whole.
AXES: dict[Path, tuple[str, ...]] = {
    ("embedding",): ("vocab", "width"),
    ("head",): ("vocab", "width"),
    **{("layers", name, "kernel"): ("layers", i, o) for name, (_, i, o) in PROJECTIONS.items()},
    **{("layers", name, "a"): ("layers", i, "rank") for name, (_, i, _) in PROJECTIONS.items()},
    **{("layers", name, "b"): ("layers", "rank", o) for name, (_, _, o) in PROJECTIONS.items()},
}


@dataclasses.dataclass(frozen=True)
class Weight:
    """An array and its name in a Hugging Face checkpoint.

    A name with `{layer}` in it stands for one tensor per layer. Those are stacked here, each transposed.
    """

    shape: tuple[int, ...]
    name: str

    @property
    def stacked(self) -> bool:
        return "{layer}" in self.name

    @property
    def tensor_names(self) -> list[str]:
        return [self.name.format(layer=layer) for layer in range(self.shape[0] if self.stacked else 1)]

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return self.shape[:0:-1] if self.stacked else self.shape


def base_weights(arch: Architecture) -> dict[Path, Weight]:
    """The `params` collection."""
    weights: dict[Path, Weight] = {
        ("embedding",): Weight(_shape(arch, ("embedding",)), "model.embed_tokens.weight"),
        ("final_norm",): Weight((arch.width,), "model.norm.weight"),
    }
    if not arch.tied:
        weights["head",] = Weight(_shape(arch, ("head",)), "lm_head.weight")

    norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    if arch.gemma:
        norms["attention_output_norm"] = "post_attention_layernorm"
        norms["mlp_norm"] = "pre_feedforward_layernorm"
        norms["mlp_output_norm"] = "post_feedforward_layernorm"
    prefix = "model.layers.{layer}"
    for norm, name in norms.items():
        weights["layers", norm] = Weight((arch.layers, arch.width), f"{prefix}.{name}.weight")
    for norm in ("q_norm", "k_norm") if arch.qk_norm else ():
        weights["layers", norm] = Weight((arch.layers, arch.head_dim), f"{prefix}.self_attn.{norm}.weight")

    for name, (block, _, _) in PROJECTIONS.items():
        shape = _shape(arch, ("layers", name, "kernel"))
        weights["layers", name, "kernel"] = Weight(shape, f"{prefix}.{block}.{name}.weight")
        if name in arch.biased:
            weights["layers", name, "bias"] = Weight(
                (arch.layers, shape[-1]), f"{prefix}.{block}.{name}.bias"
            )
    return weights


def lora_weights(arch: Architecture) -> dict[Path, Weight]:
    """The `lora` collection, under the names that PEFT gives it within the decoder."""
    return {
        ("layers", name, factor): Weight(
            _shape(arch, ("layers", name, factor)),
            f"layers.{{layer}}.{block}.{name}.lora_{factor.upper()}.weight",
        )
        for name, (block, _, _) in PROJECTIONS.items()
        for factor in "ab"
    }


def _shape(arch: Architecture, path: Path) -> tuple[int, ...]:
    sizes = {
        "layers": arch.layers,
        "vocab": arch.vocab_size,
        "width": arch.width,
        "mlp": arch.mlp_width,
        "heads": arch.heads * arch.head_dim,
        "kv_heads": arch.kv_heads * arch.head_dim,
        "rank": arch.lora_rank,
    }
    return tuple(sizes[axis] for axis in AXES[path])
