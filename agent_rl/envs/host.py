"""Calls an environment's methods, and turns whatever goes wrong into one short `EnvError`."""

import copy
import logging
import threading
from collections.abc import Callable
from typing import Any

from agent_rl.awaiting import Awaiter
from agent_rl.envs import alarms, results
from agent_rl.envs.faults import ContractError, EnvError
from agent_rl.envs.protocol import Env
from agent_rl.errors import describe


class Host:
    """Holds one environment at a time in this process: made by the first call, dropped by `close`.

    Any of its methods may be async.
    """

    def __init__(self, make_env: Callable[[], Env]) -> None:
        self._make_env = make_env
        self._env: Env | None = None
        self._lock = threading.Lock()
        self._closer: threading.Thread | None = None
        self._open = False
        self._awaiter = Awaiter()
        alarms.watch()

    def call(self, method: str, *args: Any) -> Any:
        doing = "the constructor"
        try:
            if method == "close":
                doing = method
                return self._close()
            if self._env is None:
                self._open = True
                self._env = self._awaiter.wait(self._make_env())
            doing = method
            if not hasattr(self._env, method):
                raise ContractError(f"{type(self._env).__name__} has no such method")
            # Siblings share a task, so an environment that changes its data must get a copy.
            result = self._awaiter.wait(getattr(self._env, method)(*copy.deepcopy(args)))
            if method == "reset":
                return results.checked_start(result)
            return results.checked_step(result, *args) if method == "step" else result
        except ContractError as error:
            raise ContractError(f"{method} broke the contract: {error}") from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Also SystemExit, from code that calls sys.exit.
            raise EnvError(f"{doing} raised {describe(error)}") from error

    def kill(self) -> None:
        """A thread cannot be killed, so another one closes the environment while the call still hangs."""
        with self._lock:
            if self._closer is None:
                self._awaiter.cancel()
                self._closer = threading.Thread(target=self._try_to_close, name="closer", daemon=True)
                self._closer.start()

    def wait(self, seconds: float | None = None) -> bool:
        """Waits for the `close` that `kill` began. False if the environment is still open."""
        if self._closer:
            self._closer.join(seconds)
        return not self._open

    def _close(self) -> None:
        with self._lock:
            env, self._env = self._env, None
        try:
            self._awaiter.wait(getattr(env, "close", lambda: None)())
        finally:
            if env is not None or not self._closer:  # Or else another thread is closing it.
                self._awaiter.close()
            self._open = self._open and env is None

    def _try_to_close(self) -> None:
        try:
            self.call("close")
        except EnvError as error:
            logging.getLogger(__name__).warning("An environment did not close: %s", error)
