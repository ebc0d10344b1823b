"""Which of a checkpoint's tensors are the decoder's, under which names, and which are passed over."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from agent_rl.errors import UsageError
from agent_rl.model.architecture import Architecture
from agent_rl.model.settings import is_wrapped
from agent_rl.model.tensors import Tensor

# What sees, hears or drafts further tokens. Text needs none of it.
_BESIDE = re.compile(
    r"(model\.)?(visual|vision_tower|vision_embedder|embed_vision|multi_modal_projector|audio_tower|embed_audio"
    r"|mtp)\."
)
_KEYS = re.compile(r"layers\.(\d{1,4})\.self_attn\.[kv]_(proj|norm)\.")
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def is_passed_over(name: str, arch: Architecture) -> bool:
    """A layer that borrows its keys may still have been saved with weights for its own."""
    if (keys := _KEYS.search(name)) and not _BESIDE.match(name):
        return int(keys[1]) < arch.layers and getattr(arch.kinds[int(keys[1])].mixer, "borrows", False)
    return bool(_BESIDE.match(name))


def decoder_tensors(tensors: Mapping[str, Tensor], arch: Architecture) -> dict[str, Tensor]:
    """The decoder's tensors under the names of `weights.py`, with fused experts taken apart."""
    found: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if not is_passed_over(name, arch):
            for own, part in _parts(name.replace("language_model.", ""), tensor, arch).items():
                if found.setdefault(own, part) is not part:
                    raise UsageError(
                        f"{found[own].name} and {name} in {tensor.file.parent} are the same weight. "
                        "Keep only one."
                    )
    return found


def _parts(name: str, tensor: Tensor, arch: Architecture) -> dict[str, Tensor]:
    if not ((fused := _FUSED.fullmatch(name)) and (experts := arch.experts)):
        return {name: tensor}
    halves = fused[2].split("_")
    rows, columns = (experts.width, arch.width)[:: 1 if len(halves) == 2 else -1]
    tensor.check((experts.count, len(halves) * rows, columns))
    names = [f"{fused[1]}.{expert}.{half}_proj.weight" for expert in range(experts.count) for half in halves]
    size = (tensor.stop - tensor.start) // len(names)
    return {
        part: dataclasses.replace(tensor, start=start, stop=start + size, shape=(rows, columns))
        for part, start in zip(names, range(tensor.start, tensor.stop, size), strict=True)
    }


def stays_wrapped(config: Mapping[str, Any]) -> bool:
    """Whether an export holds the whole model. Gemma 3's has always been the decoder alone."""
    return is_wrapped(config) and config["model_type"] != "gemma3"


def wrapped(name: str) -> str:
    return re.sub(r"^model\.", "model.language_model.", name)
