"""Skill writers, behind one interface."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from jax.sharding import Mesh

from agent_rl import hosts, plugins
from agent_rl.config import Config
from agent_rl.episode import Episode
from agent_rl.errors import unknown
from agent_rl.skills import builtin

_THREADS = 8


class Writer(Protocol):
    """Every host calls these alike, and the first host's results count."""

    def submit(self, episode: Episode) -> Future:
        """Starts on an episode. The result should be a mapping with a skill's three fields."""
        ...

    def flush(self) -> None:
        """Does the work that needs the device. It is called between steps."""
        return

    def close(self) -> None:
        return


class FunctionWriter(Writer):
    """Runs a function of an episode in the background. One that hangs holds up neither a step nor exit."""

    def __init__(self, function: Callable[[Episode], Any]):
        self._function = function
        self._slots = threading.Semaphore(_THREADS)

    def submit(self, episode: Episode) -> Future:
        future: Future = Future()
        if hosts.is_first():
            threading.Thread(target=self._write, args=(episode, future), name="skill", daemon=True).start()
        return future

    def _write(self, episode: Episode, future: Future) -> None:
        while not self._slots.acquire(timeout=1):
            if future.cancelled():
                return
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(self._function(episode))
        except BaseException as error:
            future.set_exception(error)
        finally:
            self._slots.release()


def make_writer(config: Config, mesh: Mesh) -> Writer | None:
    name = config.skills.writer
    if name == "none":
        return None
    if name == "builtin":
        return FunctionWriter(functools.partial(builtin.write, arguments=config.skills.per == "task"))
    if ":" in name:
        return FunctionWriter(plugins.load(name, "skill writer"))
    raise unknown("skills.writer", name, ("builtin", "none", "module:function"))
