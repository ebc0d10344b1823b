"""Lets plain code wait for a user's async code.

All of it runs on one event loop in a background thread, so a client or a semaphore that a module shares
between episodes stays on the loop that it was first used on.
"""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any

_starting = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []


def _loop() -> asyncio.AbstractEventLoop:
    def run(loop: asyncio.AbstractEventLoop) -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # Raised in a task, they stop a loop.
                loop.run_forever()

    with _starting:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=run, args=_loops[:], name="async", daemon=True).start()
    return _loops[0]


class Awaiter:
    """Awaits one thing after another in a single task. Close it when done.

    A context that `reset` enters can so be left in `close`, which anyio and MCP allow only within one task.
    """

    def __init__(self) -> None:
        self._jobs: asyncio.Queue[tuple[Awaitable, Future] | None] = asyncio.Queue()
        self._task: asyncio.Task | None = None
        self._used = self._busy = False

    def wait(self, value: Any) -> Any:
        """The result of an awaitable. Any other value comes back as it is."""
        if not inspect.isawaitable(value):
            return value
        future: Future = Future()
        self._used = True
        _loop().call_soon_threadsafe(self._submit, (value, future))
        return future.result()

    def cancel(self) -> None:
        """Cancels what is being awaited, from any thread."""
        if self._used:
            _loop().call_soon_threadsafe(lambda: self._busy and self._task and self._task.cancel())

    def close(self) -> None:
        self.cancel()
        if self._used:
            _loop().call_soon_threadsafe(self._submit, None)

    def _submit(self, job: tuple[Awaitable, Future] | None) -> None:
        self._jobs.put_nowait(job)
        self._revive()

    def _revive(self, _: object = None) -> None:
        """A task group of the user's, if one of its tasks fails, cancels ours even between two jobs."""
        if not self._jobs.empty() and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._serve())
            self._task.add_done_callback(self._revive)

    async def _serve(self) -> None:
        while job := await self._jobs.get():
            awaitable, future = job
            self._busy = True
            try:
                future.set_result(await awaitable)
            except BaseException as error:
                future.set_exception(error)
                if self._task:
                    self._task.uncancel()
            self._busy = False
