"""The kinds of layer, and how a pattern of them falls into stacks that a loop can run."""

import dataclasses
import functools
import itertools
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Attention:
    """Mixes tokens through a cache of keys and values."""

    kv_heads: int
    head_dim: int
    gated: bool = False
    """Each head of `q_proj` has a second half, whose sigmoid scales the head's output."""
    values_from_keys: bool = False
    """There is no `v_proj`."""
    pool: str = ""
    """Layers of one pool may share keys and values."""
    borrows: bool = False
    """It reads the keys and values of the last layer in its pool that has its own."""


@dataclasses.dataclass(frozen=True)
class DeltaNet:
    """Mixes tokens through a short convolution, and a state of fixed size for each value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclasses.dataclass(frozen=True)
class Experts:
    """MLPs of which a router picks `active` for each token. A layer's plain MLP is added to them."""

    count: int
    active: int
    width: int
    renormalised: bool = True
    shared_gate: bool = False
    """The plain MLP is scaled by a sigmoid."""
    normed: bool = False
    """The router, the experts and the plain MLP have norms of their own, and each expert has a scale."""
    fused: bool = True
    """Whether the family's checkpoints hold all of a layer's experts in one tensor."""

    @property
    def index_type(self) -> str:
        return "u1" if self.count <= 256 else "<u2"


@dataclasses.dataclass(frozen=True)
class Kind:
    """Layers of one kind have weights of the same shapes."""

    mixer: Attention | DeltaNet
    mlp_width: int
    experts: Experts | None = None


class Stack(NamedTuple):
    """Layers whose weights lie in one array each, under `name` in the variables."""

    name: str
    kind: Kind
    layers: tuple[int, ...]


class Section(NamedTuple):
    """Consecutive layers, which go through `stacks` in turn, `repeats` times."""

    repeats: int
    stacks: tuple[Stack, ...]


@functools.cache
def sections(kinds: tuple[Kind, ...]) -> tuple[Section, ...]:
    """Finds the pattern's periods, so that a program holds each run of a period once."""
    groups = [tuple(run) for _, run in itertools.groupby(range(len(kinds)), kinds.__getitem__)]
    runs = [(kinds.index(kinds[group[0]]), len(group)) for group in groups]
    names = itertools.chain(["layers"], (f"layers_{number}" for number in itertools.count(1)))
    found, start = [], 0
    while start < len(runs):
        period, repeats = 1, 1
        for size in range(2, (len(runs) - start) // 2 + 1):
            times = 1
            while runs[start + times * size :][:size] == runs[start : start + size]:
                times += 1
            if times > 1 and times * size > repeats * period:
                period, repeats = size, times
        stop = start + period * repeats
        stacks = (
            Stack(next(names), kinds[groups[at][0]], sum(groups[at:stop:period], ()))
            for at in range(start, start + period)
        )
        found.append(Section(repeats, tuple(stacks)))
        start = stop
    return tuple(found)
