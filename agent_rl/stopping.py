"""Turns SIGTERM, SIGHUP and Ctrl-C into an exception, at places where a run can still save its last step."""

import contextlib
import dataclasses
import signal
import socket
import threading
from collections.abc import Iterator

from agent_rl import hosts

_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


class Stopped(BaseException):
    """A signal has asked the run to stop. Like `KeyboardInterrupt`, it passes a user's `except Exception`."""

    def __init__(self, number: int):
        self.signal = signal.Signals(number)
        super().__init__(self.signal.name)

    def ending(self) -> BaseException:
        """What the caller of `train` sees. A preempted job has not failed."""
        if self.signal == signal.SIGINT:
            return KeyboardInterrupt()
        return SystemExit(0 if self.signal == signal.SIGTERM else 128 + self.signal)


@dataclasses.dataclass
class _State:
    listening: bool = False
    armed: bool = False
    received: int = 0
    interruptible: bool = False


_state = _State()


class Signals(contextlib.ExitStack):
    """Notes the signals from `listen` until it is closed. Only the main thread can listen."""

    def listen(self) -> None:
        if _state.listening or not _is_main():
            return
        _state.listening = True
        self.callback(vars(_state).update, vars(_State()))
        self.enter_context(hosts.on_failure(_interrupt))
        self.enter_context(_repeating())
        for number in _SIGNALS:
            if (
                before := signal.getsignal(number)
            ) != signal.SIG_IGN or number == signal.SIGTERM:  # As nohup.
                signal.signal(number, _receive)
                self.callback(signal.signal, number, signal.SIG_DFL if before is None else before)


@contextlib.contextmanager
def _repeating() -> Iterator[None]:
    """Python misses a signal that lands in another thread, or just before a long wait. It is sent again."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    ended = threading.Event()

    def repeat() -> None:
        with reader:
            while (number := reader.recv(1)) and not ended.wait(0.5):
                if number[0] in _SIGNALS and _state.interruptible:
                    signal.pthread_kill(threading.main_thread().ident or 0, number[0])

    threading.Thread(target=repeat, name="signals", daemon=True).start()
    with writer:
        if (before := signal.set_wakeup_fd(writer.fileno())) != -1:  # An event loop needs it more.
            signal.set_wakeup_fd(before)
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            ended.set()


def arm() -> None:
    """Until now, a signal is only noted: the run is being set up, and has nothing to save."""
    _state.armed = _state.listening and _is_main()


def received() -> int:
    """The first signal's number, or 0."""
    return _state.received


def check() -> None:
    """Raises `Stopped` on all hosts if any has had a signal. Every host must call it."""
    if _is_idle() and (number := max(hosts.gather(_state.received))):
        raise Stopped(number)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """A block that a signal ends at once. It must change no weights, and must not wait for another host."""
    if not _is_idle():
        yield
        return
    try:
        _state.interruptible = True
        if _state.received:
            raise Stopped(_state.received)
        yield
    finally:
        _state.interruptible = False


def _is_idle() -> bool:
    """Within an interruptible block a host is on its own, and a signal is acted on anyway."""
    return _state.armed and not _state.interruptible and _is_main()


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _receive(number: int, _: object) -> None:
    if number == _state.received == signal.SIGINT and not _state.interruptible:
        raise KeyboardInterrupt  # A second Ctrl-C does not wait for the save.
    _state.received = _state.received or number
    hosts.hurry()
    if _state.interruptible:
        _state.interruptible = False
        raise Stopped(_state.received)


def _interrupt() -> None:
    """Only a real signal wakes a main thread that waits for a lock or a socket."""
    if _state.interruptible:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
