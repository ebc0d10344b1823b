"""How much of a device the cache may take. A run and `agent-rl plan` both go by this."""

import math
from typing import Any

import jax

_CPU_CACHE_BYTES = 2**30
_STEP = 2**29
"""Budgets are multiples of this, so that small arrays do not change the cache's shape from step to step."""


def cache_bytes(free: int | None) -> int:
    """Three quarters of the free memory. The rest is for prefill and decode to work in."""
    return _CPU_CACHE_BYTES if free is None else max(0, free * 3 // 4 // _STEP * _STEP)


def device_bytes(shapes: Any) -> int:
    """What each device holds of a tree of sharded arrays."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def free_bytes(device: Any) -> int | None:
    """What the arrays on an accelerator leave of it. The allocator's own count would vary with timing."""
    limit = capacity(device)
    return None if limit is None else limit - array_bytes(device)


def capacity(device: Any) -> int | None:
    return (device.memory_stats() or {}).get("bytes_limit")


def array_bytes(device: Any) -> int:
    arrays = (array for array in jax.live_arrays() if device in array.sharding.device_set)
    shards = (shard.data for array in arrays for shard in array.addressable_shards if shard.device == device)
    # Arrays may share a buffer, as a frozen weight does with its sampling copy.
    return sum({shard.unsafe_buffer_pointer(): shard.nbytes for shard in shards}.values())
