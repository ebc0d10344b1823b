"""What a decoder looks like."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from agent_rl.model import settings
from agent_rl.model.kinds import Attention, DeltaNet, Experts, Kind, Stack, sections
from agent_rl.model.rope import Rope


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
    # Each layer's kind. Without it, all have attention and an MLP of the sizes above.
    pattern: tuple[Kind, ...] = ()
    # What queries are multiplied by, where that is not `head_dim ** -0.5`.
    query_scale: float | None = None
    norm_epsilon: float = 1e-6
    # What is added to a norm's stored weight.
    norm_offset: float = 0.0
    tied: bool = True
    # The projections that have a bias.
    biased: tuple[str, ...] = ()
    qk_norm: bool = False
    value_norm: bool = False
    # Norms after attention and the MLP too.
    output_norms: bool = False
    gelu: bool = False
    scaled_embedding: bool = False
    # Each layer's result is multiplied by a constant of its own.
    scaled_layers: bool = False
    # The width of the embedding that each layer has of its own, if any.
    layer_input_width: int = 0
    logit_cap: float | None = None
    lora_rank: int = 0
    lora_alpha: float = 16.0

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        """Reads a Hugging Face `config.json`, and refuses what the decoder would not compute exactly."""
        return cls(**settings.read(config))

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return self.pattern or (Kind(Attention(self.kv_heads, self.head_dim), self.mlp_width),) * self.layers

    @property
    def stacks(self) -> list[Stack]:
        return [stack for section in sections(self.kinds) for stack in section.stacks]

    @property
    def experts(self) -> Experts | None:
        """They are alike in all layers that have them."""
        return next((kind.experts for kind in self.kinds if kind.experts), None)

    @property
    def routed_layers(self) -> int:
        return sum(bool(kind.experts) for kind in self.kinds)

    @property
    def caches(self) -> dict[Attention | DeltaNet, int]:
        """How many layers keep a cache of each shape."""
        own = (kind.mixer for kind in self.kinds if not getattr(kind.mixer, "borrows", False))
        return collections.Counter(map(_cached, own))

    @property
    def cache_places(self) -> list[int]:
        """Each layer's index in the cache of its shape."""
        counts, last, places = collections.Counter[Any](), dict[str, int](), []
        for mixer in (kind.mixer for kind in self.kinds):
            pool = getattr(mixer, "pool", "")
            if not getattr(mixer, "borrows", False):
                last[pool] = counts[_cached(mixer)]
                counts[_cached(mixer)] += 1
            places.append(last[pool])
        return places


def _cached(mixer: Attention | DeltaNet) -> Attention | DeltaNet:
    return Attention(mixer.kv_heads, mixer.head_dim) if isinstance(mixer, Attention) else mixer
