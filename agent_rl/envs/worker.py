"""A process that hosts environments, one after another, and the parent's handle on it."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import psutil

from agent_rl.envs.faults import EnvError
from agent_rl.envs.host import Host
from agent_rl.errors import describe

# Not multiprocessing, whose spawned children run the user's __main__ again.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from agent_rl.envs.worker import serve; serve(int(sys.argv[1]))"
)

# The guard leads the worker's process group. Its input closes when the parent dies, however it dies; it
# then leaves an idle worker a moment to exit by itself, and kills the group. A thread in the worker could
# not do this while an environment spins in C with the interpreter lock held.
_GUARD = ("/bin/sh", "-c", "trap '' TERM; read _; sleep 2; kill -s KILL 0")


def serve(descriptor: int) -> None:
    """The worker's main loop: answers each request with `(error, result)` until the parent hangs up."""
    os.set_inheritable(descriptor, False)  # Or a child of the environment would hide a crash.
    del sys.argv[1:]
    # A scheduler sends SIGTERM to the whole job, and the trainer needs its environments to finish the step.
    signal.signal(signal.SIGTERM, lambda *_: None)
    connection = Connection(descriptor)
    host: Host | None = None
    with contextlib.suppress(EOFError, OSError):
        while True:
            request = connection.recv_bytes()
            try:
                if host is None:
                    host, result = Host(pickle.loads(request)), None
                else:
                    result = host.call(*pickle.loads(request))
                reply = cloudpickle.dumps((None, result))
            except EnvError as error:
                reply = pickle.dumps((error, None))
            except Exception as error:
                failure = EnvError(f"cannot pass a value between processes: {describe(error)}")
                reply = pickle.dumps((failure, None))
            connection.send_bytes(reply)
    if host is not None:
        with contextlib.suppress(EnvError):
            host.call("close")


class Worker:
    """Looks like a `Host`, but the environment lives in a process of its own."""

    def __init__(self, pickled_make_env: bytes) -> None:
        self.loaded = False
        self._pickled_make_env = pickled_make_env
        self._lock = threading.Lock()
        self._killed = False
        self._family: set[psutil.Process] = set()
        self._guard = subprocess.Popen(
            _GUARD,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._socket.setblocking(True)
            theirs.setblocking(True)
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
                env={**os.environ, "JAX_PLATFORMS": "cpu"},  # The accelerator belongs to the trainer.
            )
        self._connection = Connection(os.dup(self._socket.fileno()))

    @property
    def usable(self) -> bool:
        return self.loaded and not self._killed and self._process.poll() is None

    def load(self) -> None:
        """Waits until the process has started and imported the environment's code."""
        self._exchange(self._pickled_make_env, "start-up")
        self.loaded = True

    def call(self, method: str, *args: Any) -> Any:
        return self._exchange(cloudpickle.dumps((method, *args)), method)

    def _exchange(self, request: bytes, doing: str) -> Any:
        try:
            self._connection.send_bytes(request)
            reply = self._connection.recv_bytes()
        except (EOFError, OSError):
            self.stop(grace=1.0)
            code = self._process.returncode
            how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"
            raise EnvError(f"the environment's process died in {doing} ({how})") from None
        error, result = pickle.loads(reply)
        if error is not None:
            raise error
        return result

    def _note_family(self) -> None:
        """Once the process is gone, nothing leads to the children that left its group."""
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._family = self._family.union(psutil.Process(self._process.pid).children(recursive=True))

    def hang_up(self) -> None:
        """Asks the process to exit normally, which runs its atexit hooks."""
        self._note_family()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def stop(self, grace: float) -> None:
        """Gives the process `grace` seconds to exit normally, then kills whatever is left."""
        self.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self.kill()

    def kill(self) -> None:
        """Kills the process and its children, also those that left its group."""
        with self._lock:
            if self._killed:
                return
            self._killed = True
            self._note_family()
            with contextlib.suppress(OSError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            for process in self._family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._process.kill()
            self._process.wait()
            self._guard.communicate()
            self.hang_up()
            self._socket.close()
