import os
import pathlib
import subprocess

import pytest


@pytest.fixture(scope="session")
def appworld_kwargs(tmp_path_factory):
    """The `env.kwargs` for home-made tasks: two for training, one for validation and one for testing."""
    if not (home := os.environ.get("AGENT_RL_APPWORLD")):
        pytest.skip(
            "run `python -m agent_rl.envs.appworld.setup DIR --nodownload`; set AGENT_RL_APPWORLD=DIR"
        )
    home, root = pathlib.Path(home).resolve(), tmp_path_factory.mktemp("appworld")
    command = [home / "venv/bin/python", "-I", pathlib.Path(__file__).with_name("build_tasks.py")]
    subprocess.run(command, cwd=root, env={**os.environ, "APPWORLD_ROOT": str(root)}, check=True)
    return {"home": str(home), "data": str(root / "data")}
