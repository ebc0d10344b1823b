"""Runs many episodes on one thread. Each is a generator that yields the future which it waits for."""

import concurrent.futures
import dataclasses
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from agent_rl.sampling import SampleFuture

T = TypeVar("T")
Play = Generator[Future, Any, T]
"""It is sent each future's result, or thrown its exception."""
Progress = Callable[[int, int], None]
"""Is told again and again how many episodes have ended, and of how many."""


@dataclasses.dataclass
class Clock:
    """Seconds spent on the device, and waiting for environments and rewards with the device idle."""

    sampling: float = 0.0
    environments: float = 0.0


def run(
    plays: Sequence[Play[T]],
    advance: Callable[[], None],
    concurrency: int,
    lockstep: bool,
    clock: Clock,
    progress: Progress | None = None,
) -> list[T]:
    """The plays' results, in order. `advance` works on the pending `SampleFuture`s.

    In `lockstep` the device waits for every environment, so its batches do not depend on timing.
    """
    results: dict[int, T] = {}
    waiting: dict[int, Future] = {}

    def resume(index: int, done: Future | None) -> None:
        error = done.exception() if done else None
        try:
            waiting[index] = plays[index].throw(error) if error else plays[index].send(done and done.result())
        except StopIteration as stop:
            results[index] = stop.value

    try:
        while len(results) < len(plays):
            while len(waiting) < concurrency and (index := len(results) + len(waiting)) < len(plays):
                resume(index, None)
            outside = [future for future in waiting.values() if not isinstance(future, SampleFuture)]
            start = time.perf_counter()
            if lockstep:
                concurrent.futures.wait(outside)
            elif len(outside) == len(waiting):
                concurrent.futures.wait(outside, return_when=concurrent.futures.FIRST_COMPLETED)
            clock.environments += time.perf_counter() - start
            ready = sorted(index for index, future in waiting.items() if future.done())
            for index in ready:
                resume(index, waiting.pop(index))
            if waiting and not ready:
                start = time.perf_counter()
                advance()
                clock.sampling += time.perf_counter() - start
            if progress:
                progress(len(results), len(plays))
    finally:
        for play in plays:
            play.close()
    return [results[index] for index in range(len(plays))]
