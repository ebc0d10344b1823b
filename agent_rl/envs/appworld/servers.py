"""AppWorld's servers and the process-wide pool of idle ones. A server holds one world at a time."""

import atexit
import contextlib
import dataclasses
import http.client
import json
import os
import pathlib
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from typing import Any

START_SECONDS = 180.0
HEALTH_SECONDS = 10.0
EPISODES_PER_SERVER = 100
"""A server is then replaced, since what agents' code leaves in its interpreter adds up."""
IDLE_SECONDS = 600.0
"""Idle servers stop this long after the last episode, since a notebook outlives its training."""


class ServerError(RuntimeError):
    """A server died, fell silent or reported an error."""


@dataclasses.dataclass(frozen=True)
class Installation:
    python: pathlib.Path
    data: pathlib.Path


class Server:
    """One server on loopback, with a scratch folder for the logs and databases that it writes."""

    def __init__(self, installation: Installation) -> None:
        self.installation = installation
        self.episodes = 0
        self.scratch = pathlib.Path(tempfile.mkdtemp(prefix="agent-rl-appworld-"))
        (self.scratch / "data").symlink_to(installation.data)
        # The agent's code runs in this process, so it gets none of the user's tokens and keys.
        variables = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        variables |= {"HOME": str(self.scratch), "APPWORLD_ROOT": str(self.scratch)}
        variables |= {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
        keeper = pathlib.Path(__file__).with_name("keeper.py")
        # Binding here leaves no race for the port, and a request simply waits until the server is up.
        with socket.create_server(("127.0.0.1", 0)) as listener, open(self.scratch / "log", "ab") as log:
            self.port = listener.getsockname()[1]
            self.keeper = subprocess.Popen(
                [installation.python, "-I", keeper, str(listener.fileno()), self.scratch],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.scratch,
                env=variables,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def request(self, route: str, body: dict[str, Any] | None, seconds: float) -> Any:
        """The `output` of a POST, or of a GET if there is no body. A server that fails is stopped."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=seconds)
        try:
            method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, route, text, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status == 200:
                return json.load(response).get("output")
            problem = f"answered {response.status} to {route}"
            # The traceback is logged after the answer is sent, and before the next request is served.
            connection.close()
            connection.request("GET", "/")
            connection.getresponse()
        except TimeoutError:
            problem = f"was silent for {seconds:g} s on {route}"
        except (OSError, http.client.HTTPException):
            problem = f"died on {route}"
        finally:
            connection.close()
        cause = self._last_log_line()
        self.stop()
        raise ServerError(f"The AppWorld server {problem}. {cause}".strip())

    def _last_log_line(self) -> str:
        try:
            return (self.scratch / "log").read_text(errors="replace").strip().rpartition("\n")[2][:500]
        except FileNotFoundError:
            return ""

    def stop(self) -> None:
        if self.keeper.returncode is None:
            assert self.keeper.stdin
            self.keeper.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.keeper.wait(HEALTH_SECONDS)
            if self.keeper.returncode != 0:  # The keeper itself was stopped or killed.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.keeper.pid, signal.SIGKILL)
                self.keeper.wait()
                shutil.rmtree(self.scratch, ignore_errors=True)


class Pool:
    """Lends a healthy server to each running episode, and starts one when none is idle."""

    def __init__(self) -> None:
        self._idle: list[Server] = []
        self._lock = threading.Lock()
        self._expiry: threading.Timer | None = None
        # Starting is all computation: more at once than there are cores would only miss the deadline.
        self._starting = threading.Semaphore(os.cpu_count() or 1)

    def acquire(self, installation: Installation) -> Server:
        while server := self._take_idle(installation):
            with contextlib.suppress(ServerError):
                server.request("/", None, HEALTH_SECONDS)
                return server
        with self._starting:
            server = Server(installation)
            server.request("/", None, START_SECONDS)
        return server

    def _take_idle(self, installation: Installation) -> Server | None:
        with self._lock:
            for server in self._idle:
                if server.installation == installation:
                    self._idle.remove(server)
                    return server
        return None

    def release(self, server: Server) -> None:
        server.episodes += 1
        if server.episodes >= EPISODES_PER_SERVER:
            server.stop()
            return
        with self._lock:
            self._idle.append(server)
            if self._expiry:
                self._expiry.cancel()
            self._expiry = threading.Timer(IDLE_SECONDS, self.close)
            self._expiry.daemon = True
            self._expiry.start()

    def close(self) -> None:
        """Stops the idle servers."""
        with self._lock:
            idle, self._idle = self._idle, []
        for server in idle:
            server.stop()


POOL = Pool()
atexit.register(POOL.close)
