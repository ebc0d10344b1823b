"""What the sampler is asked, and what it answers."""

import concurrent.futures
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from agent_rl.cutoffs import NO_CUTOFFS, Cutoffs


@dataclasses.dataclass(frozen=True)
class Request:
    episode: int
    """An episode's context stays cached until `release`. Lower numbers go first."""
    ids: Sequence[int]
    """The whole context. What is cached of it, by any episode, is not computed again."""
    max_tokens: int
    temperature: float
    seed: int
    group: int = 0
    """Requests of one group go to one replica, where they share their prompt."""
    stopped: Callable[[Sequence[int]], bool] | None = None
    """Whether these sampled ids hold a stop string."""
    cutoffs: Cutoffs = NO_CUTOFFS
    rewritten: int = 0
    """How many of the last ids the episode's later requests may lack. A recurrent state is saved there."""
    later_turns: int = 0
    """The most requests that the episode may yet make. The cache keeps room for it to grow."""


@dataclasses.dataclass(frozen=True)
class Sample:
    ids: list[int]
    """With the stop id, or the token that completed a stop string."""
    logprobs: list[float]
    truncated: bool
    routes: np.ndarray | None = dataclasses.field(default=None, compare=False)
    """The experts `[tokens, layers, active]` of the request's ids and of all of these but the last."""


class SampleFuture(concurrent.futures.Future):
    """A sample that only calls of `Engine.advance` bring closer."""


Meanwhile = Callable[[Callable[[], bool]], None]
"""The host's work during a device call. It may submit and release, and can ask whether the call has ended."""
