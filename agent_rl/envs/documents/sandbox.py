"""Runs an agent's Python script under bubblewrap, within limits."""

import contextlib
import errno
import functools
import os
import pathlib
import platform
import re
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from typing import IO

from agent_rl.envs.documents.workspace import MAX_BYTES, MAX_FILE_BYTES, MAX_FILES, Workspace
from agent_rl.errors import UsageError

MAX_MEMORY_BYTES = 2**30
MAX_OUTPUT_BYTES = 2**20
SHOWN_OUTPUT_BYTES = 4_000

_HOME = "/workspace"
_CURE = (
    "Install bubblewrap (Debian and Ubuntu: apt install bubblewrap; Fedora: dnf install bubblewrap) and "
    'allow user namespaces. To run model-written code unconfined, set sandbox="none" in env.kwargs.'
)
# Each architecture's audit id, and its numbers for the calls that a script may not make: clone, clone3,
# unshare, memfd_create, shmget, msgget, add_key, request_key, keyctl, io_uring_setup, fork and vfork.
_DENIED_CALLS = {
    "x86_64": (0xC000003E, (56, 435, 272, 319, 29, 68, 248, 249, 250, 425, 57, 58)),
    "aarch64": (0xC00000B7, (220, 435, 97, 279, 194, 186, 217, 218, 219, 425)),
}


def require() -> None:
    """Raises, with the cure, unless bubblewrap works on this machine."""
    if not shutil.which("bwrap"):
        raise UsageError(f"Scripts need a sandbox, and bwrap was not found. {_CURE}")
    if platform.machine() not in _DENIED_CALLS:
        raise UsageError(f"The sandbox supports x86_64 and aarch64, not {platform.machine()}. {_CURE}")
    _try_once()


@functools.cache
def _try_once() -> None:
    with contextlib.closing(Workspace()) as workspace:
        workspace.write("empty.py", b"")
        result = run(workspace, "empty.py", seconds=60, confined=True)
    if result != "Exit code 0":
        raise UsageError(f"Scripts need a sandbox, and bwrap cannot start one here:\n{result}\n{_CURE}")


def exposes(path: pathlib.Path) -> bool:
    """Whether a confined script could read `path`."""
    return any(path.resolve().is_relative_to(os.path.realpath(shown)) for shown in _shown_paths())


def run(workspace: Workspace, script: str, seconds: float, confined: bool) -> str:
    """What the script printed, and how it ended."""
    home = _HOME if confined else str(workspace.root)
    variables = {"HOME": home, "TMPDIR": home, "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
    variables["LD_LIBRARY_PATH"] = os.path.join(sys.base_prefix, "lib")  # The loader's cache is not shown.
    limits = (
        f"ulimit -v {MAX_MEMORY_BYTES // 1024}; ulimit -f {MAX_FILE_BYTES // 512}; ulimit -n 64; ulimit -c 0"
    )
    command = [sys.executable, "-B", "-s", "-u", "-X", "utf8", "--", script]
    with (
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as rules,
        tempfile.TemporaryFile() as info,
    ):
        if confined:
            rules.write(_call_filter())
            rules.seek(0)
            files = ["--seccomp", str(rules.fileno()), "--info-fd", str(info.fileno())]
            command = [*_bubblewrap(workspace.root), *files, "--", *command]
        # The shell sets the limits because Python's preexec_fn can deadlock when there are threads.
        process = subprocess.Popen(
            ["/bin/sh", "-c", f'{limits}; exec "$@"', "sh", *command],
            cwd=workspace.root,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[rules.fileno(), info.fileno()] if confined else [],
            start_new_session=True,
        )
        try:
            ending = _watch(process, workspace, output, seconds)
        finally:
            _stop(process, info)
        return f"{_excerpt(output)}\n{ending}".lstrip("\n")


def _stop(process: subprocess.Popen, info: IO[bytes]) -> None:
    """Returns once the script is gone, so that it cannot swap a file for a link under the file tools."""
    if process.poll() is not None:
        return
    # bwrap outlives the sandbox's first process, which outlives the script. Killing bwrap would not wait.
    first = re.search(rb'"child-pid": (\d+)\D', os.pread(info.fileno(), 1024, 0))
    with contextlib.suppress(ProcessLookupError):
        os.kill(int(first[1]) if first else -process.pid, signal.SIGKILL)
    process.wait()


def _watch(process: subprocess.Popen, workspace: Workspace, output: IO[bytes], seconds: float) -> str:
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.05)
        if os.fstat(output.fileno()).st_size > MAX_OUTPUT_BYTES:
            return f"Killed: more than {MAX_OUTPUT_BYTES >> 20} MB of output"
        if workspace.is_full():
            return f"Killed: disk quota exceeded ({MAX_BYTES >> 20} MB, {MAX_FILES} files)"
        if process.returncode is not None:
            return f"Exit code {process.returncode}"
        if time.monotonic() > deadline:
            return f"Killed: timed out after {seconds:g} s"


def _excerpt(output: IO[bytes]) -> str:
    """The start and the end of the output. A traceback comes last."""
    size, half = os.fstat(output.fileno()).st_size, SHOWN_OUTPUT_BYTES // 2
    text = os.pread(output.fileno(), SHOWN_OUTPUT_BYTES, 0)
    if size > SHOWN_OUTPUT_BYTES:
        gap = f"\n[{size - SHOWN_OUTPUT_BYTES} bytes left out]\n".encode()
        text = text[:half] + gap + os.pread(output.fileno(), half, size - half)
    return text.decode(errors="replace").rstrip()


def _shown_paths() -> list[str]:
    """Python and the system's libraries. All of /usr or a prefix could include the user's data."""
    prefixes = dict.fromkeys(["/", "/usr", sys.base_prefix, sys.prefix])
    paths = [os.path.join(prefix, name) for prefix in prefixes for name in ("lib", "lib64")]
    paths += [os.path.join(sys.prefix, "pyvenv.cfg")]
    return [path for path in paths if os.path.exists(path)]


def _bubblewrap(folder: pathlib.Path) -> list[str]:
    command = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--die-with-parent", "--new-session"]
    command += ["--cap-drop", "ALL", "--hostname", "sandbox"]
    # An installed copy of this package holds the generator of the ground truth.
    package = pathlib.Path(__file__).resolve().parent
    for path in _shown_paths():
        command += ["--ro-bind", path, path]
        if package.is_relative_to(os.path.realpath(path)):
            hidden = os.path.join(path, package.relative_to(os.path.realpath(path)))
            command += ["--tmpfs", hidden, "--remount-ro", hidden]
    python = os.path.realpath(sys.executable)
    command += ["--ro-bind", python, python]
    if python != sys.executable:
        command += ["--symlink", python, sys.executable]
    return [*command, "--bind", str(folder), _HOME, "--chdir", _HOME, "--remount-ro", "/"]


def _call_filter() -> bytes:
    """A seccomp program that keeps a script to one process, and its memory to what `ulimit -v` counts.

    `ulimit -u` would not do: the kernel ignores it for root, and containers often run as root.
    """
    architecture, denied = _DENIED_CALLS[platform.machine()]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    allow, deny = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x00050000 | errno.EPERM)
    program = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), deny]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), deny]  # x32 numbers the same calls anew.
    for number in denied:
        program += [(if_equal, 0, 1, number), deny]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])
