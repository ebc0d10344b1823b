"""The cache on the device, and attention over its pages."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from agent_rl.model import BATCH, Architecture, product

PAGES_PER_READ = 4
"""Attention reads this many pages at a time, and stops after the last that is filled."""

Cache = tuple[Array, Array]
"""Keys and values, each [replicas, layers × pages, kv_heads, page size, head_dim]."""

_CACHE = P(BATCH, None, "tensor")
_HEADS = P(BATCH, None, "tensor")
_FAR = 2**30


class Table(NamedTuple):
    """The pages that each block of queries reads, in order. Unused entries have a count of 0."""

    pages: Int[Array, "replicas blocks entries"]
    counts: Int[Array, "replicas blocks entries"]


class Blocks(NamedTuple):
    """Tokens of several episodes, gathered into blocks that each belong to one."""

    tokens: Int[Array, "replicas blocks queries"]
    places: Int[Array, "replicas tokens"]
    """Each token's index in the flattened blocks."""


def abstract_cache(arch: Architecture, mesh: Mesh, pages: int, size: int, dtype: str) -> jax.ShapeDtypeStruct:
    """The shape of the keys, and of the values."""
    shape = (mesh.size // mesh.shape["tensor"], arch.layers * pages, arch.kv_heads, size, arch.head_dim)
    # XLA's CPU backend would widen a whole bfloat16 cache to write one token, so it holds the bare bits.
    bits = dtype == "bfloat16" and mesh.devices.flat[0].platform == "cpu"
    return jax.ShapeDtypeStruct(shape, "uint16" if bits else dtype, sharding=NamedSharding(mesh, _CACHE))


def paged_attention(
    layers: int,
    positions: Int[Array, "replicas tokens"],
    slots: Int[Array, "replicas tokens"],
    table: Table,
    blocks: Blocks | None,
) -> Callable[..., tuple[Array, Cache]]:
    """The decoder's `attend`: writes each token's key and value to its slot, then reads through `table`.

    Without `blocks`, each token is a block of its own, as in decoding.
    """

    def on_device(sharded: tuple, layer: Array, window: Array) -> tuple[Array, Cache]:
        (q, k, v), cache, (positions, slots, table, blocks) = jax.tree.map(lambda x: x[0], sharded)
        pages, kv_heads, size, dim = cache[0].shape
        first = layer * (pages // layers)
        # A row at a time: to write all heads at once, the TPU's compiler would transpose the whole cache.
        page, offset = first + slots[:, None] // size, slots[:, None] % size
        rows = (page * kv_heads + jnp.arange(kv_heads)) * size + offset
        keys, values = (
            stored.reshape(-1, dim)
            .at[rows]
            .set(new.view(stored.dtype), mode="promise_in_bounds")
            .reshape(stored.shape)
            for stored, new in zip(cache, (k, v), strict=True)
        )
        gather = (lambda x: x[:, None]) if blocks is None else (lambda x: x[blocks.tokens])
        out = _read(gather(q), gather(positions), (keys, values), first + table.pages, table.counts, window)
        out = out.reshape(-1, *q.shape[1:])
        return (out if blocks is None else out[blocks.places])[None], (keys[None], values[None])

    def attend(
        q: Array, k: Array, v: Array, layer: Array, window: Array, cache: Cache
    ) -> tuple[Array, Cache]:
        specs = ((_HEADS, _CACHE, P(BATCH)), P(), P())
        mapped = jax.shard_map(on_device, in_specs=specs, out_specs=(_HEADS, _CACHE), check_vma=False)
        return mapped(((q, k, v), cache, (positions, slots, table, blocks)), layer, window)

    return attend


def _read(
    q: Float[Array, "blocks queries heads dim"],
    positions: Int[Array, "blocks queries"],
    cache: Cache,
    pages: Int[Array, "blocks entries"],
    counts: Int[Array, "blocks entries"],
    window: Array,
) -> Float[Array, "blocks queries heads dim"]:
    """Softmax attention, accumulated a few pages at a time."""
    blocks, queries, heads, dim = q.shape
    _, kv_heads, size, _ = cache[0].shape
    group = heads // kv_heads
    q = q.reshape(blocks, queries, kv_heads, group, dim).swapaxes(1, 2).reshape(blocks, kv_heads, -1, dim)
    positions = jnp.repeat(positions, group, axis=1)
    starts = jnp.cumsum(counts, axis=1) - counts
    filled = jnp.max(jnp.sum((counts > 0) & (starts <= positions.max(axis=1, keepdims=True)), axis=1))
    offsets = jnp.arange(size)

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, peak, total = carry
        page, start, count = (
            jax.lax.dynamic_slice_in_dim(x, index * PAGES_PER_READ, PAGES_PER_READ, axis=1)
            for x in (pages, starts, counts)
        )
        rows = page[:, None, :] * kv_heads + jnp.arange(kv_heads)[:, None]
        k, v = (
            stored.reshape(-1, size, dim)
            .at[rows]
            .get(mode="promise_in_bounds")
            .view(q.dtype)
            .reshape(blocks, kv_heads, -1, dim)
            for stored in cache
        )
        key_positions = jnp.where(offsets < count[..., None], start[..., None] + offsets, _FAR)
        distance = positions[:, None, :, None] - key_positions.reshape(blocks, 1, 1, -1)
        scores = product("bhqd,bhkd->bhqk", q, k)
        scores = jnp.where((distance >= 0) & (distance < window), scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        read = product("bhqk,bhkd->bhqd", weights, v)
        return out * fade + read, new_peak, total * fade + weights.sum(axis=-1, keepdims=True)

    column = (*q.shape[:-1], 1)
    start = (jnp.zeros(q.shape), jnp.full(column, -1e30, jnp.float32), jnp.zeros(column))
    out, _, total = jax.lax.fori_loop(0, -(-filled // PAGES_PER_READ), step, start)
    out = (out / jnp.maximum(total, 1e-30)).astype(q.dtype)  # Padding sees no key.
    return (
        out.reshape(blocks, kv_heads, queries, group, dim).swapaxes(1, 2).reshape(blocks, queries, heads, dim)
    )
