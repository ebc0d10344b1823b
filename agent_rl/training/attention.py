"""Attention over a tree of tokens, in which episodes share every prefix that they have in common.

The tokens lie in depth-first order, so a token's descendants are the ones up to its `end`. A block of queries
can then see only itself and the ancestors of its first token. It reads those a block at a time, which needs
no tokens × tokens array and costs what the deepest episode costs, however many share the row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from agent_rl.model import BATCH, Attend, product
from agent_rl.training import fused

Queries = Float[Array, "kv_heads blocks queries dim"]
Keys = Float[Array, "kv_heads tokens dim"]


class Tree(NamedTuple):
    """Rows of tokens, one for each device that splits the batch."""

    positions: Int[Array, "*rows tokens"]
    ends: Int[Array, "*rows tokens"]
    """One past each token's last descendant."""
    keys: Int[Array, "*rows blocks tokens"]
    """For each block, its own tokens and then their ancestors, padded with an index past the end."""
    reads: Int[Array, "*rows"]
    """How many blocks of `keys` the deepest block needs."""


def tree_attention(tree: Tree, choose: Callable[..., fused.Kernel | None] = fused.choose) -> Attend:
    """The decoder's `attend` for the tokens of `tree`: the kernel that `choose` names, or the plain path."""

    def on_device(q: Array, k: Array, v: Array, tree: Tree, window: Array) -> Array:
        tree = jax.tree.map(lambda x: x[0], tree)
        _, tokens, kv_heads, dim = k.shape
        if kernel := choose(jax.sharding.get_abstract_mesh(), q.dtype, tokens, dim):
            return kernel(q[0], k[0], v[0], tree.positions, tree.ends, window)[None]
        grouped = q.reshape(tokens, kv_heads, -1, dim).swapaxes(0, 1)
        blocked = grouped.reshape(kv_heads, len(tree.keys), -1, dim)
        out = _attend(blocked, k[0].swapaxes(0, 1), v[0].swapaxes(0, 1), tree, window)
        return out.reshape(grouped.shape).swapaxes(0, 1).reshape(q.shape)

    def attend(q: Array, k: Array, v: Array, layer: Array, window: Array, cache: None) -> tuple[Array, None]:
        heads = P(BATCH, None, "tensor")
        specs = (heads, heads, heads, P(BATCH), P())
        mapped = jax.shard_map(on_device, in_specs=specs, out_specs=heads, check_vma=False)
        return mapped(q, k, v, tree, window), cache

    return attend


def _read(step: Array, q: Queries, k: Keys, v: Keys, tree: Tree, window: Array) -> tuple[Array, ...]:
    """The indices, keys, values and masked scores of each block's `step`th block of keys."""
    blocks, tokens = tree.keys.shape
    size = tokens // blocks
    indices = jax.lax.dynamic_slice_in_dim(tree.keys, step * size, size, axis=1)
    k, v = (x.at[:, indices].get(mode="clip") for x in (k, v))
    key_end, key_position = (x.at[indices].get(mode="clip")[:, None] for x in (tree.ends, tree.positions))
    query, position = (
        jnp.repeat(x.reshape(blocks, size), q.shape[2] // size, axis=1)[..., None]
        for x in (jnp.arange(tokens), tree.positions)
    )
    visible = (indices[:, None] <= query) & (query < key_end) & (position - key_position < window)
    return indices, k, v, jnp.where(visible, product("hbqd,hbkd->hbqk", q, k), -jnp.inf)


def _forward(q: Queries, k: Keys, v: Keys, tree: Tree, window: Array) -> tuple[Queries, tuple]:
    def accumulate(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, peak, total = carry
        _, _, values, scores = _read(step, q, k, v, tree, window)
        # The first block holds the query itself, so the peak is finite from then on.
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        out = out * fade + product("hbqk,hbkd->hbqd", weights, values)
        return out, new_peak, total * fade + weights.sum(axis=-1, keepdims=True)

    column = jnp.zeros((*q.shape[:-1], 1))
    start = (jnp.zeros(q.shape), column - jnp.inf, column)
    out, peak, total = jax.lax.fori_loop(0, tree.reads, accumulate, start)
    out = checkpoint_name((out / total).astype(q.dtype), "attended")
    return out, (q, k, v, tree, window, out, checkpoint_name(peak + jnp.log(total), "attended"))


def _backward(saved: tuple, d_out: Queries) -> tuple[Any, ...]:
    q, k, v, tree, window, out, log_total = saved
    expected = jnp.sum(d_out.astype(jnp.float32) * out, axis=-1, keepdims=True)

    def accumulate(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        d_q, d_k, d_v = carry
        indices, keys, values, scores = _read(step, q, k, v, tree, window)
        weights = jnp.exp(scores - log_total)
        d_scores = weights * (product("hbqd,hbkd->hbqk", d_out, values) - expected)
        return (
            d_q + product("hbqk,hbkd->hbqd", d_scores, keys),
            d_k.at[:, indices].add(product("hbqk,hbqd->hbkd", d_scores, q), mode="drop"),
            d_v.at[:, indices].add(product("hbqk,hbqd->hbkd", weights, d_out), mode="drop"),
        )

    gradients = jax.lax.fori_loop(0, tree.reads, accumulate, tuple(jnp.zeros(x.shape) for x in (q, k, v)))
    return *(gradient.astype(q.dtype) for gradient in gradients), None, None


@jax.custom_vjp
def _attend(q: Queries, k: Keys, v: Keys, tree: Tree, window: Array) -> Queries:
    return _forward(q, k, v, tree, window)[0]


_attend.defvjp(_forward, _backward)
