"""Keeps a second process out of a run folder."""

import contextlib
import os
import threading
import time
import uuid

import filelock
from etils import epath

from agent_rl.data import storage
from agent_rl.errors import UsageError

RENEW_SECONDS = 5.0
_MISSED_RENEWALS = 4


def _taken(folder: epath.Path) -> UsageError:
    return UsageError(f"Another process is training in {folder}. Stop it, or choose another workdir.")


class DiskLock:
    """The operating system releases it when its process dies."""

    def __init__(self, folder: epath.Path):
        self._folder, self._lock = folder, filelock.FileLock(os.fspath(folder / ".lock"), thread_local=False)

    def hold(self) -> None:
        """Takes the lock, unless this object has it."""
        if self._lock.is_locked:
            return
        with storage.writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(blocking=False)
            except filelock.Timeout:
                raise _taken(self._folder) from None

    def release(self) -> None:
        self._lock.release()


class Lease:
    """An object store has no locks. The holder rewrites an object, and one that stays unchanged is free."""

    def __init__(self, folder: epath.Path):
        self._path, self._owner = folder / ".lock", uuid.uuid4().hex
        self._released = threading.Event()
        self._renewer: threading.Thread | None = None

    def hold(self) -> None:
        """Takes the lease, or checks that it is still this object's. Of two that race, one fails here."""
        if self._renewer is None:
            self._outwait()
            storage.replace(self._path, self._owner)
            self._renewer = threading.Thread(target=self._renew, name="lease", daemon=True)
            self._renewer.start()
        elif self._lost():
            raise _taken(self._path.parent)

    def release(self) -> None:
        if self._renewer:
            self._released.set()
            self._renewer.join()
            with contextlib.suppress(UsageError), storage.writing(self._path):  # It expires by itself.
                if not self._lost():
                    self._path.unlink(missing_ok=True)

    def _read(self) -> str:
        with storage.writing(self._path):
            try:
                return self._path.read_bytes().decode(errors="replace")
            except FileNotFoundError:
                return ""

    def _lost(self) -> bool:
        return self._read().partition(" ")[0] not in (self._owner, "")

    def _outwait(self) -> None:
        """Watches for a renewal, which needs no agreement between the two machines' clocks."""
        seen = now = self._read()
        deadline = time.monotonic() + _MISSED_RENEWALS * RENEW_SECONDS
        while now and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            if (now := self._read()) not in (seen, ""):
                raise _taken(self._path.parent)

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(UsageError):  # The run's own next write reports a store that is down.
                if self._lost():
                    return
                storage.replace(self._path, f"{self._owner} {time.time()}")
