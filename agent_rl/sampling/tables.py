"""Which pages of the cache each query reads."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

PAGES_PER_READ = 4
"""The plain path and the TPU's kernel read this many pages at a time, so tables have a multiple of it."""
NOWHERE = -1
"""The position of a query that is padding. Nothing is read for it."""
FAR = 2**30
"""The position of a slot that holds no key of this context."""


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


class Places(NamedTuple):
    """The positions of each block's queries and keys."""

    queries: Int[Array, "*replicas blocks queries"]
    pages: Int[Array, "*replicas blocks entries"]
    counts: Int[Array, "*replicas blocks entries"]
    starts: Int[Array, "*replicas blocks entries"]
    """Of each page's first key."""
    keys: Int[Array, "*replicas blocks keys"]
    begin: Int[Array, "... windows"]
    end: Int[Array, "*replicas blocks"]
    """A block sees only the entries from `begin` to `end`."""


class Reader(NamedTuple):
    """Some of the keys of every token. Without `blocks`, each token is a block of its own."""

    table: Table
    blocks: Blocks | None

    def into_blocks(self, x: Array) -> Array:
        return x[:, None] if self.blocks is None else x[self.blocks.tokens]

    def out_of_blocks(self, x: Array) -> Array:
        return x[:, 0] if self.blocks is None else x.reshape(-1, *x.shape[2:])[self.blocks.places]

    def places(self, positions: Int[Array, "replicas tokens"], size: int, windows: Sequence[int]) -> Places:
        """Worked out once for all layers. Inside them, it would also keep a CPU from vectorising softmax."""
        queries, (pages, counts, first) = jax.vmap(Reader.into_blocks)(self, positions), self.table
        starts, offsets = first[..., None] + jnp.cumsum(counts, axis=-1) - counts, jnp.arange(size)
        keys = jnp.where(offsets < counts[..., None], starts[..., None] + offsets, FAR)
        seen = (counts > 0) & (starts <= queries.max(axis=-1, keepdims=True))
        ages = jnp.where(queries == NOWHERE, FAR, queries).min(axis=-1, keepdims=True) - (starts + counts - 1)
        begin = jnp.stack([jnp.sum(seen & (ages >= window), axis=-1) for window in windows], axis=-1)
        return Places(
            queries, pages, counts, starts, keys.reshape(*first.shape, -1), begin, seen.sum(axis=-1)
        )
