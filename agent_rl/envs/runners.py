"""Runs environments beside the caller, in threads or processes, so that none can stall it."""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

import cloudpickle

from agent_rl.envs.faults import EnvError, EnvTimeout
from agent_rl.envs.host import Host
from agent_rl.envs.protocol import Env
from agent_rl.envs.watchdog import Watchdog
from agent_rl.envs.worker import Worker
from agent_rl.errors import UsageError, describe, unknown

__all__ = ["EnvError", "EnvTimeout", "Runner", "Session", "make_runner"]

_START_UP_SECONDS = 120.0
_GRACE_SECONDS = 5.0
"""How long a closing runner waits for its sessions, and then for its processes."""


class Session:
    """One environment, for one episode. Its calls run in order, in one thread."""

    def __init__(self, runner: "Runner") -> None:
        self._runner = runner
        self._host: Host | Worker | None = None
        self._jobs: queue.SimpleQueue[tuple[Future, str, tuple] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._pending: set[Future] = set()
        self._failure: EnvError | None = None
        self._watchdog = Watchdog(self._fail, runner.timeout)
        self.closed = False

    def call(self, method: str, *args: Any) -> Future:
        """Queues `env.method(*args)`, which has the runner's timeout from when it starts.

        The future fails with `EnvError`. After an `EnvTimeout`, waiting and later calls fail with it too.
        """
        future: Future = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            failure = self._failure or (EnvError("the session is closed") if self.closed else None)
            if failure is None:
                self._pending.add(future)
                self._jobs.put((future, method, args))
        if failure:
            future.set_exception(failure)
        return future

    def close(self) -> None:
        """Closes the environment after the queued calls, without waiting for it."""
        with self._lock:
            self.closed = True
            self._jobs.put(None)

    def _fail(self, failure: EnvError) -> None:
        """Gives the environment up, with every call that waits for it."""
        with self._lock:
            self._failure = self._failure or failure
            pending, self._pending = self._pending, set()
        for future in pending:
            future.set_exception(failure)
        if self._host:
            self._host.kill()

    def _run(self, method: str, args: tuple) -> Any:
        if self._host is None:
            self._host = self._runner._acquire()
            if isinstance(self._host, Worker) and not self._host.loaded:
                with self._watchdog.limit("start-up", max(_START_UP_SECONDS, self._runner.timeout)):
                    self._host.load()
        with self._watchdog.limit(method, self._runner.timeout):
            return self._host.call(method, *args)

    def _serve(self) -> None:
        while job := self._jobs.get():
            future, method, args = job
            if self._failure:
                continue
            result, failure = None, None
            try:
                result = self._run(method, args)
            except EnvError as error:
                failure = error
            except BaseException as error:  # Whatever happens, the caller must get an answer.
                failure = EnvError(f"{method} could not be run: {describe(error)}")
            if failure and isinstance(self._host, Worker) and not self._host.usable:
                self._fail(failure)
            with self._lock:
                if future not in self._pending:
                    continue
                self._pending.remove(future)
            if failure:
                future.set_exception(failure)
            else:
                future.set_result(result)
        try:
            if isinstance(self._host, Host) or (self._host and self._host.usable):
                self._run("close", ())
        except EnvError as error:
            logging.getLogger(__name__).warning("An environment did not close: %s", error)
        finally:
            self._watchdog.close()
            if isinstance(self._host, Host):
                self._host.wait()
            self._runner._release(self)


class Runner:
    """Opens sessions. With `pickled_make_env` each gets a worker process, which a later one reuses."""

    def __init__(self, make_env: Callable[[], Env], pickled_make_env: bytes | None, timeout: float) -> None:
        self.timeout = timeout
        self._make_env = make_env
        self._pickled_make_env = pickled_make_env
        self._changed = threading.Condition()
        self._sessions: set[Session] = set()
        self._workers: set[Worker] = set()
        self._idle: list[Worker] = []
        self._closed = False

    def open(self) -> Session:
        """A new session. Its first call makes the environment."""
        session = Session(self)
        with self._changed:
            if self._closed:
                raise RuntimeError("The runner is closed.")
            self._sessions.add(session)
        threading.Thread(target=session._serve, name="environment", daemon=True).start()
        return session

    def _closing(self) -> bool:
        """Whether a session is about to end. One that has timed out may never do so."""
        return any(session.closed and session._host and not session._failure for session in self._sessions)

    def _acquire(self) -> Host | Worker:
        if self._pickled_make_env is None:
            return Host(self._make_env)
        with self._changed:
            # Waiting a moment for the last episode's worker is cheaper than starting another.
            self._changed.wait_for(lambda: self._idle or not self._closing(), timeout=1.0)
            if self._closed:
                raise EnvError("the runner is closed")
            while self._idle:
                worker = self._idle.pop()
                if worker.usable:
                    return worker
                worker.kill()
                self._workers.discard(worker)
            worker = Worker(self._pickled_make_env)
            self._workers.add(worker)
            return worker

    def _release(self, session: Session) -> None:
        with self._changed:
            self._sessions.discard(session)
            if isinstance(session._host, Worker):
                self._idle.append(session._host)
            self._changed.notify_all()

    def close(self) -> None:
        """Closes the open sessions and ends all processes. It waits a few seconds at most."""
        with self._changed:
            self._closed = True
            for session in self._sessions:
                session.close()
            self._changed.wait_for(lambda: not self._closing(), _GRACE_SECONDS)
            sessions, self._sessions = self._sessions, set()
            workers, self._workers = self._workers, set()
        for session in sessions:
            session._fail(EnvError("the runner is closed"))
        for worker in workers:
            worker.hang_up()
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in workers:
            worker.stop(grace=max(0.0, deadline - time.monotonic()))
        left = [
            str(session._failure)
            for session in sessions
            if isinstance(session._host, Host) and not session._host.wait(deadline - time.monotonic())
        ]
        if left:
            logging.getLogger(__name__).warning(
                "%d environment(s) hang in threads and could not be closed (%s). Processes that they started "
                "may still run. With env.isolation=process those are killed.",
                len(left),
                "; ".join(sorted(set(left))),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def make_runner(make_env: Callable[[], Env], isolation: str = "thread", timeout: float = 60.0) -> Runner:
    """A runner whose environments live in threads or processes, with `timeout` seconds for each call."""
    if isolation not in ("thread", "process"):
        raise unknown("isolation", isolation, ("thread", "process"))
    if not 0 < timeout < math.inf:
        raise UsageError(f"The environment's timeout must be a positive number of seconds, not {timeout}.")
    try:
        pickled = cloudpickle.dumps(make_env) if isolation == "process" else None
    except Exception as error:
        raise UsageError(
            f"The environment cannot be sent to a worker process: {error}. Create locks, connections and "
            "open files in its constructor, or use thread isolation."
        ) from error
    return Runner(make_env, pickled, min(timeout, threading.TIMEOUT_MAX))
