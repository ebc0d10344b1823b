"""Tries a kernel against the plain path on its own devices, before any episode depends on it."""

import collections
import dataclasses
import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from agent_rl.model import BATCH, NO_WINDOW, Architecture
from agent_rl.model.kinds import Attention, Kind
from agent_rl.sampling import batches
from agent_rl.sampling.cache import Cache, abstract_cache, paged_attention
from agent_rl.sampling.kernels.choice import HEAD_DIMS
from agent_rl.sampling.kernels.common import Kernel
from agent_rl.sampling.pages import Pages
from agent_rl.sampling.tables import NOWHERE, Reader

LARGEST_GAP = 0.02
"""The most that a head's result may differ from the plain path's, relatively. bfloat16 rounds by 0.004."""
_PAGES, _ENTRIES, _ROWS = 32, 16, 8


@functools.cache
def passes(kernel: Kernel, arch: Architecture, mesh: Mesh, dtype: str, page_size: int) -> bool:
    """Whether the kernel compiles, runs and agrees. If not, it warns once."""
    try:
        if (found := gap(kernel, arch, mesh, dtype, page_size)) <= LARGEST_GAP:
            return True
        fault = f"it differs from the plain path by {found:.2g}, and {LARGEST_GAP} is allowed"
    except Exception as error:  # Each backend and each version of it refuses in its own way.
        fault = f"{error!r:.300}"
    logging.getLogger(__name__).warning(
        "The sampler's attention kernel failed its trial on %s: %s. Sampling takes the plain path, which is "
        "correct but several times slower on long contexts.",
        mesh.devices.flat[0].device_kind,
        fault,
    )
    return False


def gap(kernel: Kernel, arch: Architecture, mesh: Mesh, dtype: str, page_size: int) -> float:
    """The largest relative error of any head's result, in decoding and in both shapes of prefill.

    The second of two layers reads random keys, with a window and without.
    """
    random, windows, gaps = np.random.default_rng(0), (3 * page_size // 2, NO_WINDOW), [0.0]

    def draw(*shape: int, scale: float = 1.0) -> np.ndarray:
        return (scale * random.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))

    for mixer in (one for one in arch.caches if isinstance(one, Attention) and one.head_dim in HEAD_DIMS):
        small = dataclasses.replace(arch, layers=2, pattern=(Kind(mixer, 0),) * 2, windows=windows)
        cache = jax.tree.map(
            lambda like: jax.device_put(draw(*like.shape).view(like.dtype), like.sharding),
            abstract_cache(small, mesh, _PAGES, page_size, 0, dtype),
        )
        for positions, readers in _cases(mesh.size // mesh.shape["tensor"], page_size):
            q = draw(*positions.shape, arch.heads, mixer.head_dim, scale=2 * mixer.head_dim**-0.5)
            new = draw(*positions.shape, mixer.kv_heads, mixer.head_dim)
            inputs = jax.device_put((q, new, positions, readers), NamedSharding(mesh, P(BATCH)))
            for window in windows:
                with jax.set_mesh(mesh):
                    found, expected = (
                        np.asarray(_attend(cache, *inputs, np.int32(window), small, one), np.float32)
                        for one in (kernel, None)
                    )
                errors, sizes = (np.linalg.norm(x, axis=-1) for x in (found - expected, expected))
                gaps.append(np.max(errors / np.maximum(sizes, 1e-6)))
    return float(np.max(gaps))


@functools.partial(jax.jit, static_argnames=("arch", "kernel"))
def _attend(
    cache: Cache,
    q: Array,
    new: Array,
    positions: Array,
    readers: list[Reader],
    window: Array,
    arch: Architecture,
    kernel: Kernel | None,
) -> Array:
    """The new keys and values go to the first slot of the scratch page, which nothing reads."""
    attend = paged_attention(cache, arch, positions, jnp.zeros_like(positions), readers, kernel)
    return attend(q, new, new, jnp.int32(1), window, cache)[0]


def _cases(replicas: int, size: int) -> list[tuple[Any, list[Reader]]]:
    """Positions and readers for contexts that fork inside pages, beside padding."""
    pages, rows = Pages(_PAGES, size, _ENTRIES), []
    stem = np.zeros(7 * size + 3, np.int32)
    for key, (shared, own) in enumerate([(len(stem), 0), (size + 5, 3 * size), (2 * size, 1), (0, 2)]):
        admitted = pages.admit(key, np.concatenate([stem[:shared], np.full(own, key, np.int32)]), 1)
        assert admitted
        rows.append(batches.Row(admitted[0], pages.slots(admitted[0]), np.zeros((1, 2)), 1, shared == 0, [0]))
    decoding = batches.next_rows([rows] * replicas, _ROWS, 1, _ENTRIES)
    cases: list = [(np.where(decoding.budget, decoding.position, NOWHERE), [decoding.shared, decoding.own])]
    for block in (batches.SHORT_BLOCK, batches.LONG_BLOCK):
        spans = [
            collections.deque(
                batches.Span(
                    row.context, row.slots, max(0, len(row.context.ids) - block - 3), len(row.context.ids)
                )
                for row in rows[1::2]
            )
            for _ in range(replicas)
        ]
        chunk = batches.next_chunk(spans, 2 * block, block, _ENTRIES)
        cases.append((chunk.positions, [chunk.reader]))
    return cases
