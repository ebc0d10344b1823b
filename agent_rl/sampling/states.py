"""The host's account of DeltaNet's states: which slot holds the state after which tokens.

A state cannot be rewound, so a request goes on from the longest snapshot that its ids begin with. Snapshots
are taken where contexts fork: where requests part from each other, at the end of a prompt, before the ids
that a template will rewrite, and at the end of a reply.
"""

import collections
from collections.abc import Collection, Hashable
from typing import NamedTuple

import numpy as np

SCRATCH_STATE, EMPTY_STATE = 0, 1
"""Padding writes to the first. The second stays zero, and every context begins with it."""
FEWEST_STATES = 8
STATES_PER_EPISODE = 4
"""Its reply's, its prompt's, and those before the rewritten ids of its first turn and its latest."""


class Stretch(NamedTuple):
    """Tokens that take the state in slot `source` to one in slot `target`."""

    start: int
    stop: int
    source: int
    target: int


class States:
    """The slots of one replica. A snapshot's key is the bytes of its ids."""

    def __init__(self, count: int):
        self._free = list(range(count - 1, EMPTY_STATE, -1))
        self.most_replies = (len(self._free) - 1) // 2
        """Each holds its own slot and its prompt's, and prefill needs one more."""
        self._slots: dict[bytes, int] = {}  # Least recently used first.
        self._forks: set[bytes] = set()
        self._kept: dict[Hashable, list[bytes]] = {}
        self._keepers = collections.Counter[bytes]()
        self._prompts: dict[Hashable, int] = {}

    def admit(
        self, episode: Hashable, ids: np.ndarray, cached: int, rewritten: int, forks: Collection[bytes]
    ) -> tuple[list[Stretch], tuple[int, int]]:
        """What to compute, in order, for the state after `ids`; then its slot, and a slot for the reply.

        The first `cached` ids have their keys and values. `forks` are what other requests will go on from.
        """
        data, width = ids.tobytes(), ids.itemsize
        usable = (key for key in self._slots if len(key) <= cached * width and data.startswith(key))
        key = max(usable, key=len, default=b"")
        source, mark = self._touch(key), data[: max(0, len(ids) - rewritten) * width]
        anchor = [first for first in self._kept.get(episode, [])[:1] if len(first) < len(key)]
        anchor = [first for first in anchor if data.startswith(first) and first in self._slots]
        for first in anchor:
            self._touch(first)
        self._keep(episode, [*anchor, mark])
        stretches = []
        for cut in sorted({mark, data, *filter(data.startswith, forks)}, key=len):
            if len(cut) > len(key):
                if cut not in self._slots:
                    self._slots[cut] = self._take()
                if cut in forks:
                    self._forks.add(cut)
                stretches.append(Stretch(len(key) // width, len(cut) // width, source, self._touch(cut)))
                key, source = cut, self._slots[cut]
        self._prompts[episode] = source
        return stretches, (source, self._take())

    def finish(self, episode: Hashable, ids: np.ndarray, slot: int) -> None:
        """The reply's `slot`, which holds the state after `ids`, becomes a snapshot."""
        key = ids.tobytes()
        del self._prompts[episode]
        if self._slots.setdefault(key, slot) != slot:
            self._free.append(slot)
        self._touch(key)
        if episode in self._kept:
            self._keep(episode, [*self._kept[episode], key])

    def release(self, episode: Hashable) -> None:
        """Its snapshots stay for others to share, until their slots are needed."""
        self._keepers -= collections.Counter(self._kept.pop(episode, []))

    def _keep(self, episode: Hashable, keys: list[bytes]) -> None:
        self.release(episode)
        self._kept[episode] = keys
        self._keepers.update(keys)

    def _touch(self, key: bytes) -> int:
        if not key:
            return EMPTY_STATE
        self._slots[key] = self._slots.pop(key)
        return self._slots[key]

    def _take(self) -> int:
        """Prefill runs in order, so a slot may be written again as soon as its readers are queued."""
        if self._free:
            return self._free.pop()
        prompts = set(self._prompts.values())
        idle = (key for key, slot in self._slots.items() if slot not in prompts)
        key = min(idle, key=lambda key: key in self._keepers or key in self._forks)
        self._forks.discard(key)
        return self._slots.pop(key)
