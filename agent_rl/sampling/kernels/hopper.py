"""Attention over pages for H100s and H200s, through Pallas's Mosaic GPU backend."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from agent_rl.model import RunningSoftmax
from agent_rl.sampling.kernels import common
from agent_rl.sampling.kernels.common import Reading

_TILE = 64
"""The rows of a product on these tensor cores, and the keys of one step."""
_STAGES = 2
"""Steps whose keys and values are in shared memory or on their way. Two programs then fit on a core."""


def read(reading: Reading, softmax: RunningSoftmax, interpret: Any = None) -> RunningSoftmax:
    """A program takes a tile of one head's rows over a share of their block's pages."""
    q, positions = reading.padded(_TILE)
    (blocks, heads, rows, dim), places = q.shape, reading.places
    splits = common.splits(blocks * heads * rows // _TILE)
    kept = min(rows, -(-reading.q.shape[2] // 8) * 8) if rows == _TILE else rows
    column = jax.ShapeDtypeStruct((splits, blocks, heads, rows), jnp.float32)
    tiled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    buffer = plgpu.SMEM((_STAGES, _TILE, dim), q.dtype, transforms=tiled)
    weighted, peak, total = plgpu.kernel(
        _program,
        out_type=(column.update(shape=(splits, blocks, heads, kept, dim)), column, column),
        scratch_types=[
            plgpu.SMEM((_TILE, dim), q.dtype, transforms=tiled),
            (buffer, buffer),
            plgpu.SMEM((_TILE, dim), jnp.float32),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        ],
        # Tiles read the same keys, so they run side by side and all but one find them in the L2 cache.
        grid=(blocks, splits, heads, rows // _TILE),
        grid_names=("block", "split", "head", "tile"),
        interpret=interpret,
    )(
        q,
        positions,
        (reading.keys.view(q.dtype), reading.values.view(q.dtype)),
        (places.pages, places.starts, places.counts, places.begin, places.end),
        reading.first[None],
        reading.window[None],
    )
    return common.merged(softmax, RunningSoftmax(weighted, peak[..., None], total[..., None]))


def _program(q: Any, positions: Any, cache: tuple, table: tuple, first: Any, window: Any, *more: Any) -> None:
    weighted_out, peak_out, total_out, queries, buffers, result, has_queries, has_keys = more
    (pages, starts, counts, begins, ends), (splits, _, heads, kept, dim) = table, weighted_out.shape
    block, split, head, tile = map(jax.lax.axis_index, ("block", "split", "head", "tile"))
    rows, steps, first, window = pl.ds(tile * _TILE, _TILE), cache[0].shape[1] // _TILE, first[0], window[0]
    begin, end = common.share(begins[block] * steps, ends[block] * steps, split, splits)
    matrix, column = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1)

    def locate(index: jax.Array) -> tuple[jax.Array, ...]:
        """A step's entry of the table, its offset in that page, and its stage."""
        return (
            jax.lax.div(index, steps),
            jax.lax.rem(index, steps) * _TILE,
            jax.lax.rem(index - begin, _STAGES),
        )

    def fetch(index: jax.Array) -> None:
        @pl.when(index < end)
        def _() -> None:
            entry, offset, stage = locate(index)
            at = ((first + pages[block, entry]) * heads + head, pl.ds(offset, _TILE))
            for stored, buffer in zip(cache, buffers, strict=True):
                plgpu.copy_gmem_to_smem(stored.at[at], buffer.at[stage], has_keys.at[stage])

    def spread(x: jax.Array, width: int) -> jax.Array:
        return jax.lax.broadcast_in_dim(x, (_TILE, width), [0])

    def multiplied(start: jax.Array, left: Any, right: Any) -> jax.Array:
        return pl.run_state(lambda total: plgpu.wgmma(total, left, right))(plgpu.ACC.init(start))

    def filled(shape: tuple[int, ...], value: float) -> jax.Array:
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), matrix if shape[1:] else column)

    plgpu.copy_gmem_to_smem(q.at[block, head, rows], queries, has_queries)
    for stage in range(_STAGES):
        fetch(begin + stage)
    positions = plgpu.load(positions.at[block, rows], layout=column, optimized=False)  # type: ignore
    plgpu.barrier_wait(has_queries)

    def step(index: jax.Array, softmax: tuple) -> tuple:
        (weighted, old, total), (entry, offset, stage) = softmax, locate(index)
        offsets = offset + plgpu.broadcasted_iota(jnp.int32, (_TILE, _TILE), 1, layout=matrix)
        seen = common.visible(
            spread(positions, _TILE), offsets, starts[block, entry], counts[block, entry], window
        )
        plgpu.barrier_wait(has_keys.at[stage])
        scores = multiplied(filled((_TILE, _TILE), 0), queries, buffers[0].at[stage].transpose((1, 0)))
        scores = jnp.where(seen, scores, -jnp.inf)
        peak = jnp.maximum(old, scores.max(axis=1))
        weights, fade = jnp.exp(scores - spread(peak, _TILE)), jnp.exp(old - peak)
        weighted = multiplied(weighted * spread(fade, dim), weights.astype(q.dtype), buffers[1].at[stage])
        plgpu.commit_smem()  # All warps have read this stage before one of them refills it.
        fetch(index + _STAGES)
        return weighted, peak, total * fade + weights.sum(axis=1)

    empty = filled((_TILE, dim), 0), filled((_TILE,), common.LOWEST), filled((_TILE,), 0)
    result[...], peak_out[split, block, head, rows], total_out[split, block, head, rows] = jax.lax.fori_loop(
        begin, end, step, empty
    )
    plgpu.commit_smem()
    real = min(kept, _TILE)
    plgpu.copy_smem_to_gmem(result.at[:real], weighted_out.at[split, block, head, pl.ds(tile * _TILE, real)])
    plgpu.wait_smem_to_gmem(0)
