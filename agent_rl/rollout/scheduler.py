"""Runs many episodes on one thread. Each is a generator that yields the future which it waits for."""

import collections
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from agent_rl.learning import overlap
from agent_rl.learning.speed import meter
from agent_rl.sampling import SampleFuture

T = TypeVar("T")
Play = Generator[Future, Any, T]
"""It is sent each future's result, or thrown its exception."""
Progress = Callable[[int, int], None]
"""Is told again and again how many episodes have ended, and of how many."""


def run(
    plays: Sequence[Play[T]],
    advance: Callable[[], None],
    concurrency: int,
    delay: int | None,
    progress: Progress | None = None,
) -> list[T]:
    """The plays' results, in order. `advance` works on the pending `SampleFuture`s.

    An environment's answer is taken `delay` calls of `advance` after it was asked for, or sooner if there is
    nothing to sample. So no batch depends on timing. With a delay of None it is taken when it comes.
    """
    results: dict[int, T] = {}
    sampling: dict[int, Future] = {}
    asked: dict[int, dict[int, Future]] = collections.defaultdict(dict)
    """What the other plays wait for, by the number of calls before they asked, oldest first."""
    begun = calls = 0

    def resume(index: int, done: Future | None) -> None:
        error = done.exception() if done else None
        try:
            future = plays[index].throw(error) if error else plays[index].send(done and done.result())
        except StopIteration as stop:
            results[index] = stop.value
        else:
            (sampling if isinstance(future, SampleFuture) else asked[calls * bool(delay)])[index] = future

    def answers() -> dict[int, Future]:
        if not asked:
            return {}
        oldest = next(iter(asked))
        if delay is None:
            overlap.wait(() if sampling else asked[oldest].values(), for_all=False)
            done = [index for index, future in asked[oldest].items() if future.done()]
            return (
                asked.pop(oldest) if len(done) == len(asked[oldest]) else {i: asked[0].pop(i) for i in done}
            )
        if sampling and calls < oldest + delay:
            return {}
        overlap.wait(asked[oldest].values())
        return asked.pop(oldest)

    try:
        while len(results) < len(plays):
            while begun < min(len(plays), len(results) + concurrency):
                resume(begun, None)
                begun += 1
            if not (ready := answers()) and sampling:
                with meter.timing("sampling"):
                    advance()
                calls += 1
                ready = {index: sampling.pop(index) for index in [*sampling] if sampling[index].done()}
            for index in sorted(ready):
                resume(index, ready[index])
            if progress:
                progress(len(results), len(plays))
    finally:
        for play in plays:
            play.close()
    return [results[index] for index in range(len(plays))]
