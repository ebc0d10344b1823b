"""The cache on the device, and attention over its pages."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from agent_rl.model import BATCH, Architecture, RunningSoftmax, storage_dtype
from agent_rl.model.kinds import Attention, DeltaNet
from agent_rl.model.sharding import repeat_heads
from agent_rl.sampling.kernels import plain
from agent_rl.sampling.kernels.choice import HEAD_DIMS
from agent_rl.sampling.kernels.common import Kernel, Reading
from agent_rl.sampling.tables import Places, Reader

Cache = dict[str, tuple[Array, Array]]
"""Keys and values for each shape of head: [devices × layers × pages × a device's heads, page size, dim].

With an axis for the heads, a CPU would copy the whole cache in every layer of a model that has only one.
"""
STATES = "states"
"""The part with DeltaNet's states and its convolution's last inputs: [devices × layers × slots, ...]."""

CACHE = P((*BATCH, "tensor"))
_HEADS = P(BATCH, None, "tensor")


def _name(mixer: Attention) -> str:
    return f"{mixer.kv_heads}x{mixer.head_dim}"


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
            cache[_name(mixer)] = (keys, keys)
    return cache


def paged_attention(
    cache: Cache,
    arch: Architecture,
    positions: Int[Array, "replicas tokens"],
    slots: Int[Array, "replicas tokens"],
    readers: Sequence[Reader],
    kernel: Kernel | None = None,
) -> Callable[..., tuple[Array, Cache]]:
    """The decoder's `attend`: writes each token's key and value to its slot, then reads through `readers`."""
    sizes = {keys.shape[-2] for name, (keys, _) in cache.items() if name != STATES}
    windows = sorted(set(arch.windows))
    places = [reader.places(positions, size, windows) for reader in readers for size in sizes]

    def on_device(layers: int, cache: tuple, sharded: tuple, layer: Array, window: Array) -> tuple:
        (q, k, v), (slots, readers, places) = jax.tree.map(lambda x: x[0], sharded)
        (_, size, dim), kv_heads = cache[0].shape, k.shape[1]
        window = window if windows[1:] else jnp.int32(windows[0])  # Saves a GPU a kernel in each layer.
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
        softmax, read = RunningSoftmax.empty(q.shape), kernel if kernel and dim in HEAD_DIMS else plain.read
        for reader, place in zip(readers, places, strict=True):
            queries, blocked = jax.tree.map(reader.into_blocks, (q, softmax))
            place = place._replace(begin=place.begin[:, sum(window > one for one in windows[:-1])])
            blocked = _read(read, queries, blocked, kv_heads, place, (keys, values), first, window)
            softmax = jax.tree.map(reader.out_of_blocks, blocked)
        return softmax.result().astype(q.dtype)[None], (keys, values)

    def attend(
        q: Array, k: Array, v: Array, layer: Array, window: Array, cache: Cache
    ) -> tuple[Array, Cache]:
        mixer = Attention(k.shape[2], k.shape[3])
        name, specs = _name(mixer), (CACHE, (_HEADS, P(BATCH)), P(), P())
        run = functools.partial(on_device, arch.caches[mixer])
        mapped = jax.shard_map(run, in_specs=specs, out_specs=(_HEADS, CACHE), check_vma=False)
        inputs = (q, repeat_heads(k), repeat_heads(v))
        out, stored = mapped(cache[name], (inputs, (slots, readers, places)), layer, window)
        return out, cache | {name: stored}

    return attend


def _read(
    kernel: Kernel,
    q: Float[Array, "blocks queries heads dim"],
    softmax: RunningSoftmax,
    kv_heads: int,
    places: Places,
    cache: tuple[Array, Array],
    first: Array,
    window: Array,
) -> RunningSoftmax:
    """`softmax` with the keys of each block's pages too. Query heads that share keys read them together."""
    blocks, queries, heads, _ = q.shape
    group = heads // kv_heads

    def by_key_head(x: Array) -> Array:
        x = x.reshape(blocks, queries, kv_heads, group, -1).swapaxes(1, 2)
        return x.reshape(blocks, kv_heads, queries * group, -1)

    def by_query(x: Array) -> Array:
        x = x.reshape(blocks, kv_heads, queries, group, -1).swapaxes(1, 2)
        return x.reshape(blocks, queries, heads, -1)

    places = places._replace(queries=jnp.repeat(places.queries, group, axis=1))
    reading = Reading(by_key_head(q), *cache, places, first, window, queries)
    return jax.tree.map(by_query, kernel(reading, jax.tree.map(by_key_head, softmax)))
