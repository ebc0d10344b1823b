"""The cache on the device, and attention over its pages."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from agent_rl.model import BATCH, Architecture, RunningSoftmax, device_kind, product, storage_dtype

PAGES_PER_READ = 4
"""Attention reads this many pages at a time, and stops after the last that is filled."""

Cache = tuple[Array, Array]
"""Keys and values, each [devices × layers × pages × a device's kv_heads, page size, head_dim].

With an axis for the heads, a CPU would copy the whole cache in every layer of a model that has only one.
"""

_CACHE = P((*BATCH, "tensor"))
_HEADS = P(BATCH, None, "tensor")
_FAR = 2**30
_CPU_QUERIES = 256


class Table(NamedTuple):
    """The pages that each block of queries reads, in order. Unused entries have a count of 0."""

    pages: Int[Array, "replicas blocks entries"]
    counts: Int[Array, "replicas blocks entries"]
    first: Int[Array, "replicas blocks"]
    """The position of the first of their tokens."""


class Blocks(NamedTuple):
    """Tokens of several episodes, gathered into blocks whose tokens read the same pages."""

    tokens: Int[Array, "replicas blocks queries"]
    places: Int[Array, "replicas tokens"]
    """Each token's index in the flattened blocks."""


class _Places(NamedTuple):
    """The positions of each block's queries and keys, and how many reads reach all that it can see."""

    queries: Int[Array, "*replicas blocks queries"]
    keys: Int[Array, "*replicas blocks keys"]
    reads: Int[Array, "*replicas blocks"]


class Reader(NamedTuple):
    """Some of the keys of every token. Without `blocks`, each token is a block of its own."""

    table: Table
    blocks: Blocks | None

    def into_blocks(self, x: Array) -> Array:
        return x[:, None] if self.blocks is None else x[self.blocks.tokens]

    def out_of_blocks(self, x: Array) -> Array:
        return x[:, 0] if self.blocks is None else x.reshape(-1, *x.shape[2:])[self.blocks.places]

    def places(self, positions: Int[Array, "replicas tokens"], size: int) -> _Places:
        """Worked out once for all layers. Inside them, it would also keep a CPU from vectorising softmax."""
        queries, counts = jax.vmap(Reader.into_blocks)(self, positions), self.table.counts
        starts, offsets = self.table.first[..., None] + jnp.cumsum(counts, axis=-1) - counts, jnp.arange(size)
        keys = jnp.where(offsets < counts[..., None], starts[..., None] + offsets, _FAR)
        filled = jnp.sum((counts > 0) & (starts <= queries.max(axis=-1, keepdims=True)), axis=-1)
        return _Places(queries, keys.reshape(*counts.shape[:-1], -1), -(-filled // PAGES_PER_READ))


def abstract_cache(arch: Architecture, mesh: Mesh, pages: int, size: int, dtype: str) -> jax.ShapeDtypeStruct:
    """The shape of the keys, and of the values."""
    shape = (mesh.size // mesh.shape["tensor"] * arch.layers * pages * arch.kv_heads, size, arch.head_dim)
    return jax.ShapeDtypeStruct(shape, storage_dtype(dtype, mesh), sharding=NamedSharding(mesh, _CACHE))


def paged_attention(
    cache: Cache,
    layers: int,
    positions: Int[Array, "replicas tokens"],
    slots: Int[Array, "replicas tokens"],
    readers: Sequence[Reader],
) -> Callable[..., tuple[Array, Cache]]:
    """The decoder's `attend`: writes each token's key and value to its slot, then reads through `readers`."""
    places = [reader.places(positions, cache[0].shape[-2]) for reader in readers]

    def on_device(cache: Cache, sharded: tuple, layer: Array, window: Array) -> tuple[Array, Cache]:
        (q, k, v), (slots, readers, places) = jax.tree.map(lambda x: x[0], sharded)
        (_, size, dim), kv_heads = cache[0].shape, k.shape[1]
        first = layer * (len(cache[0]) // kv_heads // layers)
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
        softmax = RunningSoftmax.empty(q.shape)
        for reader, place in zip(readers, places, strict=True):
            queries, blocked = jax.tree.map(reader.into_blocks, (q, softmax))
            pages = (first + reader.table.pages)[:, None] * kv_heads + jnp.arange(kv_heads)[:, None]
            blocked = _read(queries, blocked, (keys, values), pages, place, window)
            softmax = jax.tree.map(reader.out_of_blocks, blocked)
        return softmax.result().astype(q.dtype)[None], (keys, values)

    def attend(
        q: Array, k: Array, v: Array, layer: Array, window: Array, cache: Cache
    ) -> tuple[Array, Cache]:
        specs = (_CACHE, (_HEADS, P(BATCH)), P(), P())
        mapped = jax.shard_map(on_device, in_specs=specs, out_specs=(_HEADS, _CACHE), check_vma=False)
        return mapped(cache, ((q, k, v), (slots, readers, places)), layer, window)

    return attend


def _read(
    q: Float[Array, "blocks queries heads dim"],
    softmax: RunningSoftmax,
    cache: Cache,
    pages: Int[Array, "blocks kv_heads entries"],
    places: _Places,
    window: Array,
) -> RunningSoftmax:
    """`softmax` with the keys of each block's `pages` too."""
    blocks, queries, heads, dim = q.shape
    kv_heads, size = pages.shape[1], cache[0].shape[1]
    group, together = heads // kv_heads, _blocks_together(blocks, queries)

    def by_key_head(x: Array) -> Array:
        x = x.reshape(blocks, queries, kv_heads, group, -1).swapaxes(1, 2)
        return x.reshape(blocks, kv_heads, queries * group, -1)

    def by_query(x: Array) -> Array:
        x = x.reshape(blocks, kv_heads, queries, group, -1).swapaxes(1, 2)
        return x.reshape(blocks, queries, heads, -1)

    def read(inputs: tuple) -> RunningSoftmax:
        (q, softmax), pages, places = inputs
        positions = jnp.repeat(places.queries, group, axis=1)[:, None, :, None]

        def step(index: Array, softmax: RunningSoftmax) -> RunningSoftmax:
            page, key_positions = (
                jax.lax.dynamic_slice_in_dim(x, index * count, count, axis=-1)
                for x, count in ((pages, PAGES_PER_READ), (places.keys, PAGES_PER_READ * size))
            )
            k, v = (
                stored.at[page].get(mode="promise_in_bounds").view(q.dtype).reshape(*page.shape[:2], -1, dim)
                for stored in cache
            )
            distance = positions - key_positions[:, None, None]
            visible = (distance >= 0) & (distance < window)
            return softmax.add(jnp.where(visible, product("bhqd,bhkd->bhqk", q, k), -jnp.inf), v)

        return jax.lax.fori_loop(0, places.reads.max(), step, softmax)

    inputs = (jax.tree.map(by_key_head, (q, softmax)), pages, places)
    batches = jax.tree.map(lambda x: x.reshape(-1, together, *x.shape[1:]), inputs)
    return jax.tree.map(by_query, jax.lax.map(read, batches))


def _blocks_together(blocks: int, queries: int) -> int:
    """An accelerator wants few, large steps. A CPU gains more by skipping the blocks that are padding."""
    if device_kind(jax.sharding.get_abstract_mesh()) != "cpu":
        return blocks
    most = max(1, min(blocks // 2, _CPU_QUERIES // queries))
    return max(count for count in range(1, most + 1) if blocks % count == 0)
