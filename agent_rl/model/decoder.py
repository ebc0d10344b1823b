"""The one decoder that the sampler, the student, the teacher and the reference all run.

It has no attention algorithm of its own. The caller's `attend` decides which keys a query sees and
what is cached, so sampling and training differ in nothing else. `weights.py` describes the variables.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from agent_rl.errors import unknown
from agent_rl.model.architecture import NO_WINDOW, Architecture
from agent_rl.model.norm import rms_norm
from agent_rl.model.products import matmul
from agent_rl.model.rope import rotate
from agent_rl.model.rounding import nearest
from agent_rl.model.sharding import constrain, look_up, split_tokens
from agent_rl.model.weights import PROJECTIONS, Variables

# (q [P, N, heads, D], k [P, N, kv_heads, D], v, layer, window, cache) -> (out [P, N, heads, D], cache).
# q and k are rotated, and q is scaled. A key is visible when `query position - key position < window`.
Attend = Callable[[Array, Array, Array, Array, Array, Any], tuple[Array, Any]]

# What a layer keeps for the backward pass. It computes the rest again.
REMAT = {
    "none": None,
    "products": jax.checkpoint_policies.save_only_these_names("product", "attended"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def forward(
    variables: Variables,
    arch: Architecture,
    tokens: Int[Array, "P N"],
    positions: Int[Array, "P N"],
    attend: Attend,
    cache: Any = None,
    *,
    dtype: DTypeLike,
    remat: str = "none",
) -> tuple[Float[Array, "P N width"], Any]:
    """The float32 hidden states after the final norm, and `cache` after every layer's `attend`.

    Without a `lora` collection in `variables`, this is the base model.
    """
    if remat not in REMAT:
        raise unknown("remat", remat, REMAT)
    return Decoder(arch, attend, dtype, remat).apply(variables, tokens, positions, cache)


def output_embedding(variables: Variables, arch: Architecture) -> Float[Array, "vocab width"]:
    """The matrix whose products with a hidden state are the logits."""
    return variables["params"]["embedding" if arch.tied else "head"]


def _norm(x: Array, weight: Array, arch: Architecture) -> Array:
    scale = 1 + weight.astype(jnp.float32) if arch.gemma else weight.astype(jnp.float32)
    return rms_norm(x, scale, arch.norm_epsilon)


class Projection(nn.Module):
    """A linear map, with its bias and its low-rank adapter if the variables hold them.

    The kernel may be in the form that `storage_dtype` names.
    """

    arch: Architecture
    dtype: DTypeLike

    def __call__(self, x: Array) -> Array:
        kernel: Array = self.get_variable("params", "kernel")
        y = matmul(x, kernel.view(self.dtype) if kernel.dtype == jnp.uint16 else kernel, self.dtype)
        if self.has_variable("lora", "a"):
            low = checkpoint_name(matmul(x, self.get_variable("lora", "a"), self.dtype), "product")
            y += matmul(
                low * (self.arch.lora_alpha / low.shape[-1]), self.get_variable("lora", "b"), self.dtype
            )
        if self.has_variable("params", "bias"):
            y += self.get_variable("params", "bias")
        return checkpoint_name(constrain(y, PROJECTIONS[str(self.name)][2]), "product")


class Layer(nn.Module):
    """Attention and a gated MLP, each added to the float32 residual stream."""

    arch: Architecture
    attend: Attend
    dtype: DTypeLike
    between: Callable[[Array], Array]
    """Lays the residual stream out for its way from one layer to the next."""

    @nn.compact
    def __call__(
        self, carry: tuple[Array, Any], layer: Array, window: Array, tables: tuple[Array, ...]
    ) -> tuple[tuple[Array, Any], None]:
        arch, (x, cache) = self.arch, carry

        def project(name: str, x: Array) -> Array:
            return Projection(arch, self.dtype, name=name)(x)

        def norm(name: str, x: Array) -> Array:
            """Families differ in which norms they have."""
            return (
                _norm(x, self.get_variable("params", name), arch) if self.has_variable("params", name) else x
            )

        # Both layouts are pinned at both ends, or the compiler spreads one of them to the other's side.
        x = constrain(self.between(x), "width")
        h = norm("attention_norm", x)
        q, k, v = (project(f"{name}_proj", h).reshape(*x.shape[:2], -1, arch.head_dim) for name in "qkv")
        table = jnp.where(window == NO_WINDOW, tables[0], tables[1]) if arch.window_rope else tables[0]
        q = rotate(norm("q_norm", q), table) * (arch.query_scale or arch.head_dim**-0.5)
        k = rotate(norm("k_norm", k), table)
        h, cache = self.attend(
            q.astype(self.dtype), k.astype(self.dtype), v.astype(self.dtype), layer, window, cache
        )
        h = checkpoint_name(constrain(h.reshape(*x.shape[:2], -1), "heads"), "attended")
        x += norm("attention_output_norm", project("o_proj", h))

        h = norm("mlp_norm", x)
        h = (nn.gelu if arch.gemma else nn.silu)(project("gate_proj", h)) * project("up_proj", h)
        x += norm("mlp_output_norm", project("down_proj", h))
        return (self.between(constrain(x, "width")), cache), None


class Decoder(nn.Module):
    """Embeds the tokens and scans one `Layer` over the stacked weights."""

    arch: Architecture
    attend: Attend
    dtype: DTypeLike
    remat: str

    @nn.compact
    def __call__(self, tokens: Array, positions: Array, cache: Any) -> tuple[Array, Any]:
        arch = self.arch
        x = nearest(look_up(self.get_variable("params", "embedding"), tokens), self.dtype)
        x = x * arch.width**0.5 if arch.gemma else x
        tables = tuple(rope.table(positions, arch.head_dim) for rope in (arch.rope, arch.window_rope) if rope)

        policy = REMAT[self.remat]
        # The backward pass keeps every layer's input, which is the largest array of a long row.
        between = split_tokens if policy else functools.partial(constrain, features="width")
        layers = nn.scan(
            nn.remat(Layer, policy=policy, prevent_cse=False) if policy else Layer,
            variable_axes={"params": 0, "lora": 0},
            in_axes=(0, 0, nn.broadcast),
            check_constancy_invariants=False,  # It would trace the layer twice.
        )(arch, self.attend, self.dtype, between, name="layers")
        (x, cache), _ = layers(
            (between(x), cache), jnp.arange(arch.layers), jnp.asarray(arch.windows), tables
        )
        return _norm(constrain(x, "width"), self.get_variable("params", "final_norm"), arch), cache
