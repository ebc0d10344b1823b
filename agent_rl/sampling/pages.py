"""The host's account of the cache: which pages hold which tokens, and who shares them.

A context is a list of pages, each with the number of its slots that this context uses. A context that forks
from another in the middle of a page shares that page's first slots and goes on in a new one, so keys and
values are computed once and never copied.
"""

import bisect
import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np

SCRATCH_PAGE = 0
"""Padding writes here, and nothing reads it."""


@dataclasses.dataclass(eq=False)
class Context:
    """The cached tokens of one episode. `counts` may cover more slots than `ids`: room for a reply."""

    ids: np.ndarray
    pages: list[int]
    counts: list[int]
    busy: bool = False
    """Being decoded, so it must stay."""
    released: bool = False
    """Its episode is over; it stays only for others to share, until its pages are needed."""


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """The number of leading ids that `a` and `b` share."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _order(context: Context) -> bytes:
    return context.ids.tobytes()


class Pages:
    """The pages of one replica's cache."""

    def __init__(self, count: int, size: int, most_per_context: int):
        self.size, self._most = size, most_per_context
        self._free = list(range(count - 1, SCRATCH_PAGE, -1))
        self.capacity = len(self._free)
        self._users = [0] * count
        self._filled = [0] * count
        self._contexts: dict[Hashable, Context] = {}  # Least recently used first.
        self._sorted: list[Context] = []

    def held(self, key: Hashable) -> tuple[list[int], int]:
        """The pages of `key`'s context, and the slots that it has in them."""
        context = self._contexts.get(key)
        return (context.pages, sum(context.counts)) if context else ([], 0)

    def reusable(self, key: Hashable, ids: np.ndarray) -> tuple[list[int], int]:
        """The same for the part of `ids` that `admit` would find cached."""
        prefix = self._prefix(key, ids)
        return prefix.pages, len(prefix.ids)

    def release(self, key: Hashable) -> None:
        if key in self._contexts:
            self._contexts[key].released = True

    def admit(
        self,
        key: Hashable,
        ids: np.ndarray,
        room: int,
        displace: Sequence[Hashable] = (),
        alone: bool = False,
    ) -> tuple[Context, int] | None:
        """Makes `key` a context for `ids` and `room` more tokens, or returns None if that does not fit now.

        Also returns how many of `ids` are cached already, or due to be by an earlier admission. The idle
        among `displace` may lose their contexts, in that order, and then compute them again. A request that
        is `alone` always fits: after those, it displaces any other.
        """
        length = len(ids) + room
        context = self._prefix(key, ids)
        for page in context.pages:
            self._users[page] += 1
        if len(context.pages) + self.needed_for(length - len(context.ids)) > self._most:
            context = self._emptied(context)  # Forked so often that its table would overflow.
        self._drop(key)
        displace = [*displace, *self._contexts] if alone else displace
        if not self._make_room(self.needed_for(length - len(context.ids)), displace):
            if not alone:
                self._keep(key, context)
                return None
            context = self._emptied(context)  # Alone in the cache, it fits once it has no half-used pages.
        cached = len(context.ids)
        self._grow(context, length - cached)
        context.ids, context.busy = ids, True
        self._keep(key, context)
        return context, cached

    def finish(self, key: Hashable, computed: np.ndarray) -> None:
        """Records the tokens that decoding added to `key`'s context, and frees the room that it left."""
        context = self._contexts[key]
        self._forget(key)
        context.ids, context.busy = np.concatenate([context.ids, computed]), False
        spare = sum(context.counts) - len(context.ids)
        while spare:
            taken = min(spare, context.counts[-1])
            context.counts[-1] -= taken
            self._filled[context.pages[-1]] -= taken
            spare -= taken
            if not context.counts[-1]:
                context.counts.pop()
                self._leave(context.pages.pop())
        self._keep(key, context)

    def slots(self, context: Context) -> np.ndarray:
        """Where each token of `context` lives, as page × page size + offset."""
        counts = np.asarray(context.counts)
        shifts = np.asarray(context.pages) * self.size - (np.cumsum(counts) - counts)
        return np.repeat(shifts, counts) + np.arange(counts.sum())

    def needed_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def _prefix(self, key: Hashable, ids: np.ndarray) -> Context:
        """The longest cached prefix of `ids`, which a sorted neighbour has. It is not yet a user of pages."""
        own, place = self._contexts.get(key), bisect.bisect(self._sorted, ids.tobytes(), key=_order)
        candidates = ([own] if own else []) + self._sorted[max(place - 1, 0) : place + 1]
        source = max(candidates, key=lambda candidate: common_prefix(candidate.ids, ids), default=None)
        context = Context(ids[: common_prefix(source.ids, ids) if source else 0], [], [])
        left = len(context.ids)
        for page, count in zip(source.pages, source.counts, strict=True) if source else ():
            if left <= 0:
                break
            context.pages.append(page)
            context.counts.append(min(count, left))
            left -= count
        return context

    def _grow(self, context: Context, tokens: int) -> None:
        last = context.pages[-1] if context.pages else None
        if last is not None and (self._users[last] == 1 or self._filled[last] == context.counts[-1]):
            taken = min(tokens, self.size - context.counts[-1])
            context.counts[-1] += taken
            self._filled[last] = context.counts[-1]
            tokens -= taken
        for start in range(0, tokens, self.size):
            page = self._free.pop()
            self._users[page], self._filled[page] = 1, min(self.size, tokens - start)
            context.pages.append(page)
            context.counts.append(self._filled[page])

    def _make_room(self, pages: int, displace: Sequence[Hashable]) -> bool:
        if len(self._free) < pages:
            for key in [*(key for key, context in self._contexts.items() if context.released), *displace]:
                if len(self._free) < pages and key in self._contexts and not self._contexts[key].busy:
                    self._drop(key)
        return len(self._free) >= pages

    def _keep(self, key: Hashable, context: Context) -> None:
        self._contexts[key] = context
        bisect.insort(self._sorted, context, key=_order)

    def _forget(self, key: Hashable) -> Context:
        context = self._contexts.pop(key)
        self._sorted.remove(context)
        return context

    def _drop(self, key: Hashable) -> None:
        if key in self._contexts:
            self._emptied(self._forget(key))

    def _emptied(self, context: Context) -> Context:
        for page in context.pages:
            self._leave(page)
        return Context(context.ids[:0], [], [])

    def _leave(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            self._free.append(page)
