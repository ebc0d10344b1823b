"""Installs AppWorld in a virtual environment of its own, since it pins pydantic 1.

Usage: python -m agent_rl.envs.appworld.setup DIR [--nodownload]
"""

import os
import pathlib
import shlex
import subprocess
import sys
from collections.abc import Sequence

from absl import app, flags

from agent_rl.envs.appworld.env import HOME_VARIABLE
from agent_rl.errors import UsageError

_REQUIREMENT = "appworld==0.1.3.post1"


def install(home: pathlib.Path, download: bool) -> None:
    """Fills `home` with `venv/` and, if asked, the benchmark's `data/`. What is finished is not redone."""
    venv, marker = home / "venv", home / "venv/agent_rl_installed"

    def run(what: str, *command: str | pathlib.Path) -> None:
        print(f"{what}...", flush=True)
        variables = {**os.environ, "APPWORLD_ROOT": str(home), "APPWORLD_CACHE": str(home / "cache")}
        if subprocess.run(command, cwd=home, env=variables).returncode:
            raise UsageError(f"{what} failed; the cause is above. Run this command again to go on.")

    home.mkdir(parents=True, exist_ok=True)
    if not marker.exists() or marker.read_text() != _REQUIREMENT:
        run("Making a virtual environment", sys.executable, "-m", "venv", venv)
        run(f"Installing {_REQUIREMENT}", venv / "bin/python", "-m", "pip", "install", "-q", _REQUIREMENT)
        run("Unpacking the apps", venv / "bin/appworld", "install")
        marker.write_text(_REQUIREMENT)
    # AppWorld's download deletes an existing data folder, and exits with 0 when it is refused.
    if download and not (home / "data").exists():
        run("Downloading the tasks", venv / "bin/appworld", "download", "data")
        if not (home / "data/datasets").is_dir():
            raise UsageError(
                "The tasks could not be downloaded. Run this command again, or add --nodownload."
            )


def _main(argv: Sequence[str]) -> None:
    if len(argv) != 2:
        raise app.UsageError("Give one folder to install AppWorld in.")
    home = pathlib.Path(argv[1]).expanduser().resolve()
    try:
        install(home, flags.FLAGS.download)
    except (UsageError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(f"AppWorld is ready. To use it:\n  export {HOME_VARIABLE}={shlex.quote(str(home))}")


if __name__ == "__main__":
    flags.DEFINE_bool("download", True, "Download the benchmark's tasks into DIR/data.")
    app.run(_main)
