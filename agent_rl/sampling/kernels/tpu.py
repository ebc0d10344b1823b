"""Attention over pages for TPUs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from agent_rl.model import RunningSoftmax
from agent_rl.sampling.kernels import common
from agent_rl.sampling.kernels.common import Reading
from agent_rl.sampling.tables import FAR, PAGES_PER_READ

_SUBLANES = 16
"""The rows of bfloat16 in a vector register."""
_QUERY_ENTRIES = 4 * 512 * 128
"""What a program holds of all its heads, so that it stays within 16 MiB of vector memory."""
_MOST_HEADS = 4


def read(reading: Reading, softmax: RunningSoftmax, interpret: Any = False) -> RunningSoftmax:
    """A program takes a few heads of a block, and copies their next pages in while it works on the last."""
    q, positions = reading.padded(_SUBLANES)
    (blocks, heads, rows, dim), places, size = q.shape, reading.places, reading.keys.shape[1]
    most = max(1, min(_MOST_HEADS, _QUERY_ENTRIES // (rows * dim)))
    together = max(count for count in range(1, most + 1) if heads % count == 0)
    table = jnp.stack([(reading.first + places.pages) * heads, places.starts, places.counts], axis=1)

    def by_head(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, together, rows, width), lambda block, part, *_: (block, part, 0, 0))

    def by_block(x: jax.Array, **where: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda block, *_: (block, 0, 0), **where)

    positions, in_place = positions[..., None], pl.BlockSpec(memory_space=pl.ANY)
    buffer = pltpu.VMEM((2, PAGES_PER_READ, together, size, dim), q.dtype)
    parts = pl.pallas_call(
        _program,
        [jax.ShapeDtypeStruct((blocks, heads, rows, width), jnp.float32) for width in (dim, 1, 1)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(blocks, heads // together),
            in_specs=[
                by_block(table, memory_space=pltpu.SMEM),
                by_head(dim),
                by_block(positions),
                (in_place, in_place),
            ],
            out_specs=[by_head(dim), by_head(1), by_head(1)],
            scratch_shapes=[(buffer, buffer), pltpu.SemaphoreType.DMA((2,))],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=interpret,
        name="paged_attention",
    )(
        places.begin // PAGES_PER_READ,
        -(-places.end // PAGES_PER_READ) * (places.begin < places.end),
        reading.window[None],
        table,
        q,
        positions,
        (reading.keys.view(q.dtype), reading.values.view(q.dtype)),
    )
    return common.merged(softmax, RunningSoftmax(*(part[None] for part in parts)))


def _program(begins: Any, ends: Any, window: Any, table: Any, q: Any, positions: Any, *more: Any) -> None:
    cache, *out, buffers, semaphores = more
    (heads, _, dim), size = q.shape, cache[0].shape[1]
    begin, end, first_head = begins[pl.program_id(0)], ends[pl.program_id(0)], pl.program_id(1) * heads

    def copies(index: jax.Array) -> list[Any]:
        return [
            pltpu.make_async_copy(
                stored.at[pl.ds(table[0, index * PAGES_PER_READ + page] + first_head, heads)],
                buffer.at[index % 2, page],
                semaphores.at[index % 2],
            )
            for page in range(PAGES_PER_READ)
            for stored, buffer in zip(cache, buffers, strict=True)
        ]

    def fetch(index: jax.Array) -> None:
        @pl.when(index < end)
        def _() -> None:
            for copy in copies(index):
                copy.start()

    for ref, value in zip(out, RunningSoftmax.empty(q.shape), strict=True):
        ref[...] = value
    fetch(begin)

    @pl.loop(begin, end)
    def step(index: jax.Array) -> None:
        fetch(index + 1)
        for copy in copies(index):
            copy.wait()
        # Joined as positions, since not every TPU can join masks.
        offsets, places = jax.lax.broadcasted_iota(jnp.int32, (1, size), 1), []
        for entry in (index * PAGES_PER_READ + page for page in range(PAGES_PER_READ)):
            places.append(jnp.where(offsets < table[2, entry], table[1, entry] + offsets, FAR))
        distance = positions[...] - jnp.concatenate(places, axis=1)
        seen = (distance >= 0) & (distance < window[0])
        for head in range(heads):
            k, v = (buffer[index % 2, :, head].reshape(-1, dim) for buffer in buffers)
            softmax = common.folded(RunningSoftmax(*(ref[head] for ref in out)), q[head], k, v, seen)
            for ref, value in zip(out, softmax, strict=True):
                ref[head] = value
