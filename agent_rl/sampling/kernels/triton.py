"""Attention over pages for NVIDIA's cards from Ampere on, through Pallas's Triton backend."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from agent_rl.model import RunningSoftmax
from agent_rl.sampling.kernels import common
from agent_rl.sampling.kernels.common import Reading

_FEWEST_ROWS = 16
"""A product on tensor cores takes no fewer."""
_QUERY_ENTRIES, _KEY_ENTRIES = 128 * 128, 64 * 128
"""What a program holds at a time. Three steps of keys and values then fit an A100's shared memory."""


def read(reading: Reading, softmax: RunningSoftmax, interpret: bool = False) -> RunningSoftmax:
    """A program takes a tile of one head's rows over a share of their block's pages."""
    (blocks, heads, rows, dim), places = reading.q.shape, reading.places
    tile = min(max(_FEWEST_ROWS, pl.next_power_of_2(rows)), _QUERY_ENTRIES // dim)
    q, positions = reading.padded(tile)
    tiles = q.shape[2] // tile
    splits = common.splits(blocks * heads * tiles)
    column = jax.ShapeDtypeStruct((splits, *q.shape[:3], 1), jnp.float32)
    parts = pl.pallas_call(
        functools.partial(_program, tile=tile),
        (column.update(shape=(splits, *q.shape)), column, column),
        # Tiles read the same keys, so they run side by side and all but one find them in the L2 cache.
        grid=(tiles, heads * splits, blocks),
        compiler_params=pltriton.CompilerParams(
            num_warps=8 if tile * dim == _QUERY_ENTRIES else 4, num_stages=3
        ),
        interpret=interpret,
        name="paged_attention",
    )(
        q,
        positions,
        reading.keys.view(q.dtype),
        reading.values.view(q.dtype),
        (places.pages, places.starts, places.counts, places.begin, places.end),
        reading.first[None],
        reading.window[None],
    )
    return common.merged(softmax, RunningSoftmax(*parts))


def _program(
    q: Any,
    positions: Any,
    keys: Any,
    values: Any,
    table: tuple,
    first: Any,
    window: Any,
    *out: Any,
    tile: int,
) -> None:
    (pages, starts, counts, begin, end), (splits, _, heads, _, dim) = table, out[0].shape
    rows, block = pl.ds(pl.program_id(0) * tile, tile), pl.program_id(2)
    head, split = pl.program_id(1) % heads, pl.program_id(1) // heads
    width = min(keys.shape[1], _KEY_ENTRIES // dim)
    steps = keys.shape[1] // width
    q, positions, first, window = q[block, head, rows], positions[block, rows], first[0], window[0]

    def step(index: jax.Array, softmax: RunningSoftmax) -> RunningSoftmax:
        entry, offset = jax.lax.div(index, steps), jax.lax.rem(index, steps) * width
        at = ((first + pages[block, entry]) * heads + head, pl.ds(offset, width))
        offsets = offset + jnp.arange(width)[None]
        seen = common.visible(positions[:, None], offsets, starts[block, entry], counts[block, entry], window)
        return common.folded(softmax, q, keys[at], values[at], seen)

    share = common.share(begin[block] * steps, end[block] * steps, split, splits)
    for ref, value in zip(out, jax.lax.fori_loop(*share, step, RunningSoftmax.empty(q.shape)), strict=True):
        ref[split, block, head, rows] = value
