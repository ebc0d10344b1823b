"""Lays pending work out as the fixed-shape arrays that the device programs take."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from agent_rl.cutoffs import NO_CUTOFFS, Cutoffs
from agent_rl.sampling.pages import Context
from agent_rl.sampling.programs import Chunk, Rows
from agent_rl.sampling.states import SCRATCH_STATE
from agent_rl.sampling.tables import Blocks, Reader, Table

SHORT_BLOCK, LONG_BLOCK = 16, 128
_SIBLINGS = 8
"""Rows that read their common pages together."""


@dataclasses.dataclass
class Span:
    """The tokens of a context from `start` to `stop`, and the slots of its state before and after them."""

    context: Context
    slots: np.ndarray
    start: int
    stop: int
    source: int = SCRATCH_STATE
    target: int = SCRATCH_STATE

    def __len__(self) -> int:
        return self.stop - self.start


@dataclasses.dataclass
class Row:
    """A reply being sampled."""

    context: Context
    slots: np.ndarray
    uniforms: np.ndarray
    temperature: float
    group: int
    fed: list[int]
    """The prompt's last token, then the sampled ones."""
    cutoffs: Cutoffs = NO_CUTOFFS
    states: tuple[int, int] = (SCRATCH_STATE, SCRATCH_STATE)
    """The slots of its prompt's state and of its own."""
    logprobs: list[float] = dataclasses.field(default_factory=list)


def empty_chunk(replicas: int, size: int, block: int, entries: int) -> Chunk:
    """Short blocks are half empty on average, so they come in twice the number; long ones need a spare."""
    blocks = 2 * size // block if block == SHORT_BLOCK else size // block + 1
    reader = Reader(_empty_table(replicas, blocks, entries), _empty_blocks(replicas, blocks, block, size))
    return Chunk(*np.zeros((3, replicas, size), np.int32), reader, np.zeros((replicas, blocks, 3), np.int32))  # type: ignore


def empty_rows(replicas: int, count: int, steps: int, entries: int) -> Rows:
    shape = (replicas, count)
    token, position, budget = np.zeros((3, *shape), np.int32)
    slots, uniforms = np.zeros((*shape, steps), np.int32), np.zeros((*shape, steps, 2), np.float32)
    blocks = 2 * count // _SIBLINGS  # Groups thin out as their episodes end.
    shared = Reader(
        _empty_table(replicas, blocks, entries), _empty_blocks(replicas, blocks, _SIBLINGS, count)
    )
    own = Reader(_empty_table(replicas, count, entries), None)
    temperature, states = np.zeros(shape, np.float32), np.zeros((*shape, 2), np.int32)
    return Rows(token, position, budget, temperature, slots, uniforms, shared, own, states)  # type: ignore


def chunk_shape(
    queues: Sequence[collections.deque[Span]], sizes: Sequence[int], on_cpu: bool
) -> tuple[int, int]:
    """The tokens of the next chunk, and of each of its blocks. Every block reads its whole context.

    A CPU pays for each query of padding, and an accelerator far more for each reading.
    """
    waiting = max(sum(map(len, queue)) for queue in queues)
    size = next((size for size in sizes[:0:-1] if 4 * waiting >= 3 * size), sizes[0])
    if on_cpu:
        long = size > LONG_BLOCK and all(len(queue[0]) >= size for queue in queues if queue)
    else:
        long = 2 * waiting >= LONG_BLOCK * max(map(len, queues))
    return size, LONG_BLOCK if long else SHORT_BLOCK


def next_chunk(queues: Sequence[collections.deque[Span]], size: int, block: int, entries: int) -> Chunk:
    """Takes the next tokens off each replica's queue. They stay in order: later spans read earlier ones."""
    chunk = empty_chunk(len(queues), size, block, entries)
    table, blocks = chunk.reader
    assert blocks
    for replica, queue in enumerate(queues):
        used = 0
        for index in range(table.pages.shape[1]):
            if not queue or used == size:
                break
            span = queue[0]
            count = min(block, len(span), size - used)
            source, target = np.arange(span.start, span.start + count), np.arange(used, used + count)
            chunk.tokens[replica, target] = span.context.ids[source]
            chunk.positions[replica, target] = source
            chunk.slots[replica, target] = span.slots[source]
            blocks.tokens[replica, index] = np.minimum(used + np.arange(block), target[-1])
            blocks.places[replica, target] = index * block + np.arange(count)
            _enter(table, (replica, index), span.context, slice(None))
            chunk.states[replica, index] = span.source, span.target, count
            used += count
            span.start, span.source = span.start + count, span.target
            if not len(span):
                queue.popleft()
    return chunk


def next_rows(replicas: Sequence[Sequence[Row]], count: int, steps: int, entries: int) -> Rows:
    """The arrays for up to `steps` more tokens of each row, padded to `count` rows a replica."""
    rows = empty_rows(len(replicas), count, steps, entries)
    cutoffs = np.full((len(replicas), count, 3), NO_CUTOFFS, np.float32)
    for replica, members in enumerate(replicas):
        for index, row in enumerate(members):
            at, done = (replica, index), len(row.logprobs)
            position, uniforms = len(row.context.ids) + done, row.uniforms[done : done + steps]
            rows.token[at], rows.position[at] = row.fed[-1], position
            rows.budget[at], rows.temperature[at] = len(uniforms), row.temperature
            rows.slots[at][: len(uniforms)] = row.slots[position : position + steps]
            rows.uniforms[at][: len(uniforms)] = uniforms
            cutoffs[at], rows.states[at] = row.cutoffs, row.states[1] if done else row.states
        _share(rows, replica, members)
    return rows if (cutoffs == NO_CUTOFFS).all() else rows._replace(cutoffs=cutoffs)  # type: ignore


def _share(rows: Rows, replica: int, members: Sequence[Row]) -> None:
    """Splits each row's pages into those that its block reads together, and the rest."""
    table, blocks = rows.shared
    assert blocks
    order = sorted(range(len(members)), key=lambda index: members[index].group)
    groups = [list(group) for _, group in itertools.groupby(order, lambda index: members[index].group)]
    for runs in (groups, [order]):  # Too many groups may still have a tool listing in common.
        parts = [run[at : at + _SIBLINGS] for run in runs for at in range(0, len(run), _SIBLINGS)]
        if len(parts) <= table.pages.shape[1]:
            break
    common = [_common_pages([members[index].context for index in part]) for part in parts]
    most = max((pages for part, pages in zip(parts, common, strict=True) if len(part) > 1), default=0)
    for number, (part, pages) in enumerate(zip(parts, np.minimum(common, most), strict=True)):
        blocks.tokens[replica, number] = np.resize(part, _SIBLINGS)
        blocks.places[replica, part] = number * _SIBLINGS + np.arange(len(part))
        _enter(table, (replica, number), members[part[0]].context, slice(pages))
        for index in part:
            _enter(rows.own.table, (replica, index), members[index].context, slice(pages, None))


def _common_pages(contexts: Sequence[Context]) -> int:
    entries = zip(*(zip(context.pages, context.counts, strict=True) for context in contexts), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda entry: len(set(entry)) == 1, entries))


def _empty_table(replicas: int, blocks: int, entries: int) -> Table:
    pages, counts = np.zeros((2, replicas, blocks, entries), np.int32)
    return Table(pages, counts, np.zeros((replicas, blocks), np.int32))  # type: ignore


def _empty_blocks(replicas: int, blocks: int, size: int, tokens: int) -> Blocks:
    return Blocks(np.zeros((replicas, blocks, size), np.int32), np.zeros((replicas, tokens), np.int32))  # type: ignore


def _enter(table: Table, at: tuple[int, int], context: Context, part: slice) -> None:
    pages = context.pages[part]
    table.pages[at][: len(pages)], table.counts[at][: len(pages)] = pages, context.counts[part]
    table.first[at] = sum(context.counts[: part.start or 0])
