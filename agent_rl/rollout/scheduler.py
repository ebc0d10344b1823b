"""Runs many episodes on one thread. Each is a generator that yields the future which it waits for."""

import collections
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from agent_rl.learning import overlap
from agent_rl.learning.speed import meter
from agent_rl.sampling import Meanwhile, SampleFuture

T = TypeVar("T")
Play = Generator[Future, Any, T]
"""It is sent each future's result, or thrown its exception."""
Progress = Callable[[int, int], None]
"""Is told again and again how many episodes have ended, and of how many."""
_POLL_SECONDS = 0.002


def run(
    plays: Sequence[Play[T]],
    advance: Callable[[Meanwhile], None],
    concurrency: int,
    delay: int | None,
    progress: Progress | None = None,
) -> list[T]:
    """The plays' results, in order. `advance` works on the pending `SampleFuture`s.

    An environment's answer is taken `delay` calls of `advance` after it was asked for, or sooner if there is
    nothing to sample. So no batch depends on timing. With a delay of None it is taken when it comes.
    Unless the delay is 0, the plays' own work is done during those calls, and its requests join the next.
    """
    results: dict[int, T] = {}
    sampling: dict[int, Future] = {}
    asked: dict[int, dict[int, Future]] = collections.defaultdict(dict)
    """What the other plays wait for, by the number of calls before they asked, oldest first."""
    replies: dict[int, Future] = {}
    """What the last call completed, until the plays are given it."""
    begun = calls = worked = 0

    def resume(index: int, done: Future | None) -> None:
        error = done.exception() if done else None
        try:
            future = plays[index].throw(error) if error else plays[index].send(done and done.result())
        except StopIteration as stop:
            results[index] = stop.value
        else:
            (sampling if isinstance(future, SampleFuture) else asked[calls * bool(delay)])[index] = future

    def take(ready: dict[int, Future], device_idles: Callable[[], bool] = lambda: True) -> None:
        for index in sorted(ready):
            with meter.timing("host" if device_idles() else "sampling"):
                resume(index, ready.pop(index))

    def arrived() -> dict[int, Future]:
        done = {index: asked[0].pop(index) for index in [*asked[0]] if asked[0][index].done()}
        if not asked[0]:
            del asked[0]
        return done

    def oldest() -> dict[int, Future]:
        futures = asked[first := next(iter(asked))].values()
        overlap.wait(futures, for_all=delay is not None)
        return arrived() if delay is None else asked.pop(first)

    def meanwhile(device_idles: Callable[[], bool]) -> None:
        nonlocal worked
        worked += 1
        take(replies, device_idles)
        if delay is None:
            take(arrived(), device_idles)
        while delay and asked and (first := next(iter(asked))) + delay <= calls + 1:
            while not device_idles() and wait(asked[first].values(), _POLL_SECONDS).not_done:
                pass
            take(oldest(), device_idles)

    try:
        while len(results) < len(plays):
            while begun < min(len(plays), len(results) + concurrency):
                resume(begun, None)
                begun += 1
            if asked and (delay == 0 or not sampling):
                take(oldest())
            elif sampling:
                with meter.timing("sampling"):
                    advance(meanwhile)
                if worked == calls:  # The device had nothing to do beside which to work.
                    meanwhile(lambda: True)
                calls += 1
                replies |= {index: sampling.pop(index) for index in [*sampling] if sampling[index].done()}
                if delay == 0 or not sampling:
                    take(replies)
            if progress:
                progress(len(results), len(plays))
    finally:
        for play in plays:
            play.close()
    return [results[index] for index in range(len(plays))]
