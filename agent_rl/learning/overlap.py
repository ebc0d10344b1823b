"""Lets an update work while episodes are played, without the result depending on timing.

The update runs on a thread of its own, but only during the first play of the block that it is beside, and
that play does not return until the update has reached `pause`. So the two sides' other code always runs
in the same order, and only one of them talks to the other hosts at a time. On shared devices they also
take turns: the update gets a micro-batch whenever the play waits for its environments.
"""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Generic, TypeVar

from agent_rl import hosts, stopping
from agent_rl.learning.speed import meter

T = TypeVar("T")
_BRIEF_SECONDS = 0.02
"""A shorter wait is not worth a micro-batch, which may take much longer."""
_POLL_SECONDS = 0.1


class _Abandoned(BaseException):
    """The play has failed or was stopped."""


class _Roles(threading.local):
    player: "Beside | None" = None
    worker: "Beside | None" = None


_roles = _Roles()


class Beside(Generic[T]):
    """Runs `work` beside a `with` block, and finishes it after the block. `apart` says it has own devices."""

    def __init__(self, work: Callable[[], T], apart: bool):
        self._work, self._apart, self._changed = work, apart, threading.Condition()
        self._thread = threading.Thread(target=self._run, name="update", daemon=True)
        self._outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._lent = self._working = self._paused = self._released = self._abandoned = False

    def __enter__(self) -> "Beside[T]":
        return self

    def __exit__(self, *_: object) -> None:
        self._set(_abandoned=True)
        if self._thread.ident:
            self._thread.join()

    def result(self) -> T:
        """Lets the work go on past its `pause`, and waits for its end."""
        self._set(_lent=True, _released=True)
        if not self._thread.ident:
            self._thread.start()
        with meter.timing(None):
            return self._outcome.result()

    @contextlib.contextmanager
    def during_play(self) -> Iterator[None]:
        """The first play within this block starts the work."""
        _roles.player = self
        try:
            yield
        finally:
            _roles.player = None

    def _set(self, **values: bool) -> None:
        with self._changed:
            vars(self).update(values)
            self._changed.notify_all()

    def _until(self, condition: Callable[[], bool]) -> None:
        """The player waits. In short waits, so that a signal is never missed."""
        with self._changed:
            while not (condition() or self._outcome.done()):
                self._changed.wait(_POLL_SECONDS)
        self._raise_failure()

    def _raise_failure(self) -> None:
        if self._outcome.done():
            self._outcome.result()

    def _run(self) -> None:
        _roles.worker = self
        try:
            self._take_turn()
            self._outcome.set_result(self._work())
        except BaseException as error:
            self._outcome.set_exception(error)
        self._set(_working=False)

    def _take_turn(self) -> None:
        """It goes on once every host has lent its devices, since a collective would wait for the others."""
        with meter.timing(None):
            while True:
                self._set(_working=False)
                with self._changed:
                    self._changed.wait_for(lambda: self._lent or self._abandoned, _POLL_SECONDS)
                    self._working = self._lent
                if self._abandoned:
                    raise _Abandoned
                lent, signals = zip(*hosts.gather([self._working, stopping.received()]), strict=True)
                if any(signals):
                    raise stopping.Stopped(max(signals))
                if all(lent):
                    return

    def _pause(self) -> None:
        with meter.timing(None), self._changed:
            self._set(_working=False, _paused=True)
            self._changed.wait_for(lambda: self._released or self._abandoned)
        if self._abandoned:
            raise _Abandoned

    @contextlib.contextmanager
    def _lending(self) -> Iterator[None]:
        if self._apart or self._paused or self._outcome.done():
            yield
            return
        self._set(_lent=True)
        yield
        self._set(_lent=False)
        self._until(lambda: not self._working)


@contextlib.contextmanager
def playing() -> Iterator[None]:
    """Marks a play on this host alone, during which no method's code runs."""
    if not (beside := _roles.player):
        yield
        return
    beside._set(_lent=beside._apart)
    beside._thread.start()
    yield
    _roles.player = None
    beside._set(_lent=True)
    with meter.timing(None):
        beside._until(lambda: beside._paused)


def wait(futures: Collection[concurrent.futures.Future], for_all: bool = True) -> None:
    """Waits for environments or rewards, and meanwhile lends the devices to an update, if there is one."""
    beside = _roles.player if _roles.player and _roles.player._thread.ident else None
    until = concurrent.futures.ALL_COMPLETED if for_all else concurrent.futures.FIRST_COMPLETED

    def ended(seconds: float) -> bool:
        if beside:
            beside._raise_failure()
        if _roles.worker and stopping.received():  # No signal interrupts this thread.
            raise stopping.Stopped(stopping.received())
        done, pending = concurrent.futures.wait(futures, seconds, until)
        return not pending or bool(done and not for_all)

    start, worked = time.perf_counter(), meter.learning_seconds()
    with meter.timing(None):
        if not ended(_BRIEF_SECONDS):
            with beside._lending() if beside else contextlib.nullcontext():
                while not ended(_POLL_SECONDS):
                    pass
    lent = meter.learning_seconds() - worked if beside and not beside._apart else 0.0
    meter.seconds["environments"] += max(0.0, time.perf_counter() - start - lent)


def before_batch() -> None:
    """Where device work may be stopped, or give way to sampling. Every host must call it.

    So no host enters a collective, which it could not leave, after another has failed.
    """
    if _roles.worker:
        _roles.worker._take_turn()
    else:
        stopping.check()


def pause() -> None:
    """Work beside a block waits here for the block's end, before it changes weights or plays itself."""
    if _roles.worker:
        _roles.worker._pause()


def is_beside() -> bool:
    return _roles.worker is not None
