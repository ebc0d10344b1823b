"""Notices code that sets an alarm in a thread. Python refuses that, and scorers tend to hide the refusal."""

import _signal  # type: ignore[import-not-found]
import contextlib
import functools
import logging
import signal
import threading
import traceback
from collections.abc import Iterator
from typing import Any

_ALARMS = {getattr(signal, name, None) for name in ("SIGALRM", "SIGVTALRM", "SIGPROF")}
_local = threading.local()


@functools.cache
def watch() -> None:
    """From now on such an attempt is noticed. It fails as before; no audit event tells of it."""
    install = _signal.signal

    @functools.wraps(install)
    def watched(number: int, handler: Any) -> Any:
        if number in _ALARMS and threading.current_thread() is not threading.main_thread():
            caller = traceback.extract_stack(limit=3)[0]
            getattr(_local, "notice", _warn)(f"{caller.filename}:{caller.lineno}")
        return install(number, handler)

    _signal.signal = watched


@contextlib.contextmanager
def noted() -> Iterator[list[str]]:
    """The places where this thread tries it meanwhile. They earn no warning."""
    places: list[str] = []
    _local.notice = places.append
    try:
        yield places
    finally:
        del _local.notice


@functools.cache
def _warn(place: str) -> None:
    logging.getLogger(__name__).warning(
        "%s sets a signal alarm, which fails in a thread. If that error is caught, right answers may score "
        "0. Call it from code that is not async, and in an environment set env.isolation=process.",
        place,
    )
