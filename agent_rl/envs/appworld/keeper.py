"""Runs one AppWorld server until standard input closes. A script for AppWorld's own Python.

Only the owner holds the other end of that pipe, so it closes however the owner ends, SIGKILL included. A
thread in the server could not keep this watch: the agent's code runs there and can hold the interpreter.
"""

import os
import shutil
import subprocess
import sys


def main(socket_fd: int, scratch: str) -> None:
    command = ["uvicorn", "appworld.serve.environment:app", "--fd", str(socket_fd), "--log-level", "warning"]
    server = subprocess.Popen(
        [sys.executable, "-m", *command], stdin=subprocess.DEVNULL, pass_fds=[socket_fd]
    )
    os.close(socket_fd)  # With this copy open, requests to a dead server would wait instead of failing.
    sys.stdin.read()
    server.kill()
    server.wait()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
