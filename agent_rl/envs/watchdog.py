"""Times an environment's calls from one thread. A timer for each call would cost more than most calls do."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from agent_rl.envs.faults import EnvTimeout


class Watchdog:
    """Calls `fail` for each limit that is exceeded. No limit may be under `shortest` seconds."""

    def __init__(self, fail: Callable[[EnvTimeout], None], shortest: float):
        self._fail, self._shortest = fail, shortest
        self._closing = threading.Condition()
        self._limit: tuple[float, str, float] | None = None
        self._started = self._closed = False

    @contextlib.contextmanager
    def limit(self, doing: str, seconds: float) -> Iterator[None]:
        with self._closing:
            if not self._started:
                threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
            self._started, self._limit = True, (time.monotonic() + seconds, doing, seconds)
        try:
            yield
        finally:
            with self._closing:  # If it has fired, the worker must be dead before anybody could reuse it.
                self._limit = None

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._closing.notify()

    def _watch(self) -> None:
        """It never sleeps for longer than the shortest limit, so a new one need not wake it."""
        with self._closing:
            while not self._closed:
                left = self._limit[0] - time.monotonic() if self._limit else self._shortest
                if self._limit and left <= 0:
                    (_, doing, seconds), self._limit = self._limit, None
                    self._fail(EnvTimeout(f"{doing} gave no answer in {seconds:g} s"))
                else:
                    self._closing.wait(min(left, self._shortest))
