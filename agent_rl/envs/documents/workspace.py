"""An episode's folder, and file operations that cannot leave it."""

import errno
import os
import pathlib
import shutil
import subprocess
import tempfile
import weakref

MAX_FILE_BYTES = 10 * 2**20
MAX_BYTES = 256 * 2**20
MAX_FILES = 1_000


class Workspace:
    """Every method fails with an `OSError` whose `strerror` can be shown to the agent."""

    def __init__(self) -> None:
        # A script may change the mode of its own folder, so a private one stands around it.
        private = tempfile.mkdtemp(prefix="agent_rl-documents-")
        self.close = weakref.finalize(self, _remove, private)
        self.root = pathlib.Path(private).resolve() / "workspace"
        self.root.mkdir()

    def locate(self, name: str) -> pathlib.Path:
        """Where `name` leads once links are followed. No script runs meanwhile, so it stays there."""
        if "\0" in name or len(name) > 255:
            raise OSError(errno.EINVAL, "Invalid file name")
        try:
            path = pathlib.Path(os.path.realpath(self.root / name))
        except RecursionError as error:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP)) from error
        # realpath gives up at a loop of links, and what it returns then may still hold a link.
        if not path.is_relative_to(self.root) or any(part.is_symlink() for part in (path, *path.parents)):
            raise OSError(errno.EACCES, "Permission denied: outside the working folder")
        if path.exists() and not path.is_file():  # Opening a named pipe would block for ever.
            raise OSError(errno.EINVAL, "Not a regular file")
        return path

    def read(self, name: str) -> bytes:
        path = self.locate(name)
        if path.stat().st_size > MAX_FILE_BYTES:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        return path.read_bytes()

    def write(self, name: str, content: bytes) -> None:
        path = self.locate(name)
        if len(content) > MAX_FILE_BYTES:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        if len(content) > (path.stat().st_size if path.exists() else -1) and self.is_full():
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def is_full(self) -> bool:
        """Whether the folder is past `MAX_BYTES` or `MAX_FILES`. Safe to call while a script writes."""
        size, count, folders = 0, 0, [str(self.root)]
        while folders:
            try:
                with os.scandir(folders.pop()) as entries:
                    for entry in entries:
                        status = entry.stat(follow_symlinks=False)
                        size, count = size + max(status.st_size, 512 * status.st_blocks), count + 1
                        if size > MAX_BYTES or count > MAX_FILES:
                            return True
                        if entry.is_dir(follow_symlinks=False):
                            folders.append(entry.path)
            except FileNotFoundError:
                continue
            except OSError:  # A folder that cannot be measured could hold anything.
                return True
        return False


def _remove(folder: str) -> None:
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):  # A script left folders that are read-only or deeply nested.
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, folder], check=False, capture_output=True)
