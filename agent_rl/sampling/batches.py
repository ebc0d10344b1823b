"""Lays pending work out as the fixed-shape arrays that the device programs take."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from agent_rl.sampling.cache import Blocks, Table
from agent_rl.sampling.pages import Context
from agent_rl.sampling.programs import Chunk, Rows

SHORT_BLOCK, _LONG_BLOCK = 16, 128


@dataclasses.dataclass
class Span:
    """The tokens of a context from `start` on, which are not cached yet."""

    context: Context
    slots: np.ndarray
    start: int

    def __len__(self) -> int:
        return len(self.context.ids) - self.start


@dataclasses.dataclass
class Row:
    """A reply being sampled."""

    context: Context
    slots: np.ndarray
    uniforms: np.ndarray
    temperature: float
    fed: list[int]
    """The prompt's last token, then the sampled ones."""
    logprobs: list[float] = dataclasses.field(default_factory=list)


def empty_chunk(replicas: int, size: int, block: int, entries: int) -> Chunk:
    """Short blocks are half empty on average, so they come in twice the number; long ones need a spare."""
    blocks = 2 * size // block if block == SHORT_BLOCK else size // block + 1
    flat = [np.zeros((replicas, size), np.int32) for _ in range(4)]
    table = Table(*np.zeros((2, replicas, blocks, entries), np.int32))
    return Chunk(*flat[:3], table, Blocks(np.zeros((replicas, blocks, block), np.int32), flat[3]))  # type: ignore


def empty_rows(replicas: int, count: int, steps: int, entries: int) -> Rows:
    shape = (replicas, count)
    token, position, budget = np.zeros((3, *shape), np.int32)
    slots, uniforms = np.zeros((*shape, steps), np.int32), np.zeros((*shape, steps, 2), np.float32)
    table = Table(*np.zeros((2, *shape, entries), np.int32))
    return Rows(token, position, budget, np.zeros(shape, np.float32), slots, uniforms, table)  # type: ignore


def next_chunk(queues: Sequence[collections.deque[Span]], sizes: Sequence[int], entries: int) -> Chunk:
    """Takes the next tokens off each replica's queue. They stay in order: later spans read earlier ones."""
    waiting = max(sum(map(len, queue)) for queue in queues)
    size = next((size for size in sizes[:0:-1] if waiting > size // 2), sizes[0])
    long = size > _LONG_BLOCK and all(len(queue[0]) >= size for queue in queues if queue)
    block = _LONG_BLOCK if long else SHORT_BLOCK
    chunk = empty_chunk(len(queues), size, block, entries)
    for replica, queue in enumerate(queues):
        used = 0
        for index in range(chunk.table.pages.shape[1]):
            if not queue or used == size:
                break
            span = queue[0]
            count = min(block, len(span), size - used)
            source, target = np.arange(span.start, span.start + count), np.arange(used, used + count)
            chunk.tokens[replica, target] = span.context.ids[source]
            chunk.positions[replica, target] = source
            chunk.slots[replica, target] = span.slots[source]
            chunk.blocks.tokens[replica, index] = np.minimum(used + np.arange(block), target[-1])
            chunk.blocks.places[replica, target] = index * block + np.arange(count)
            _enter(chunk.table, (replica, index), span.context)
            used += count
            span.start += count
            if not len(span):
                queue.popleft()
    return chunk


def next_rows(replicas: Sequence[Sequence[Row]], count: int, steps: int, entries: int) -> Rows:
    """The arrays for up to `steps` more tokens of each row, padded to `count` rows a replica."""
    rows = empty_rows(len(replicas), count, steps, entries)
    for replica, members in enumerate(replicas):
        for index, row in enumerate(members):
            at, done = (replica, index), len(row.logprobs)
            position, uniforms = len(row.context.ids) + done, row.uniforms[done : done + steps]
            rows.token[at], rows.position[at] = row.fed[-1], position
            rows.budget[at], rows.temperature[at] = len(uniforms), row.temperature
            rows.slots[at][: len(uniforms)] = row.slots[position : position + steps]
            rows.uniforms[at][: len(uniforms)] = uniforms
            _enter(rows.table, at, row.context)
    return rows


def _enter(table: Table, at: tuple[int, int], context: Context) -> None:
    table.pages[at][: len(context.pages)] = context.pages
    table.counts[at][: len(context.counts)] = context.counts
