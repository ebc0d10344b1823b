"""The cache on the device, and attention over its pages."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from agent_rl.model import BATCH, Architecture, RunningSoftmax, device_kind, product, storage_dtype
from agent_rl.model.kinds import Attention, DeltaNet
from agent_rl.model.sharding import repeat_heads

PAGES_PER_READ = 4
"""Attention reads this many pages at a time, and stops after the last that is filled."""

Cache = dict[str, tuple[Array, Array]]
"""Keys and values for each shape of head: [devices × layers × pages × a device's heads, page size, dim].

With an axis for the heads, a CPU would copy the whole cache in every layer of a model that has only one.
"""
STATES = "states"
"""The part with DeltaNet's states and its convolution's last inputs: [devices × layers × slots, ...]."""

CACHE = P((*BATCH, "tensor"))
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


def abstract_cache(arch: Architecture, mesh: Mesh, pages: int, size: int, states: int, dtype: str) -> Any:
    """The shapes of a cache in which each replica has so many `pages` of `size` tokens, and `states`."""
    tensor, cache = mesh.shape["tensor"], {}

    def array(count: int, *shape: int, dtype: str = "float32") -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((mesh.size * count, *shape), dtype, sharding=NamedSharding(mesh, CACHE))

    for mixer, layers in arch.caches.items():
        if isinstance(mixer, DeltaNet):
            tail = (mixer.taps - 1, mixer.key_heads // tensor, mixer.channels // mixer.key_heads)
            state = (mixer.value_heads // tensor, mixer.key_dim, mixer.value_dim)
            cache[STATES] = (array(layers * states, *state), array(layers * states, *tail))
        else:
            heads = math.lcm(mixer.kv_heads, tensor) // tensor
            keys = array(layers * pages * heads, size, mixer.head_dim, dtype=storage_dtype(dtype, mesh))
            cache[f"{mixer.kv_heads}x{mixer.head_dim}"] = (keys, keys)
    return cache


def paged_attention(
    cache: Cache,
    arch: Architecture,
    positions: Int[Array, "replicas tokens"],
    slots: Int[Array, "replicas tokens"],
    readers: Sequence[Reader],
) -> Callable[..., tuple[Array, Cache]]:
    """The decoder's `attend`: writes each token's key and value to its slot, then reads through `readers`."""
    sizes = {keys.shape[-2] for name, (keys, _) in cache.items() if name != STATES}
    places = [reader.places(positions, size) for reader in readers for size in sizes]

    def on_device(layers: int, cache: tuple, sharded: tuple, layer: Array, window: Array) -> tuple:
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
        name, specs = "{}x{}".format(*k.shape[2:]), (CACHE, (_HEADS, P(BATCH)), P(), P())
        run = functools.partial(on_device, arch.caches[Attention(k.shape[2], k.shape[3])])
        mapped = jax.shard_map(run, in_specs=specs, out_specs=(_HEADS, CACHE), check_vma=False)
        inputs = (q, repeat_heads(k), repeat_heads(v))
        out, stored = mapped(cache[name], (inputs, (slots, readers, places)), layer, window)
        return out, cache | {name: stored}

    return attend


def _read(
    q: Float[Array, "blocks queries heads dim"],
    softmax: RunningSoftmax,
    cache: tuple[Array, Array],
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
