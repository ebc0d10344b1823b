"""Lets SIGTERM stop all hosts between two steps."""

import contextlib
import signal
import threading

from agent_rl import hosts


class Stopped(Exception):
    """All hosts have agreed to stop, and everything is saved."""


class Sigterm(contextlib.ExitStack):
    """Notes SIGTERM from `listen` until it is closed. Only the main thread can listen."""

    _received = False

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_received", True))
            self.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL if before is None else before)

    def on_any_host(self) -> bool:
        return any(hosts.gather(self._received))
