"""Installs the project as a user would: in a clean environment, away from the checkout."""

import json
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

uv = pytest.importorskip("uv")
pytestmark = pytest.mark.slow

ROOT = pathlib.Path(__file__).parents[1]
OLDEST_JAX = "0.10.0"
BRIEF = ("warm_start.steps=2", "steps=2", "rollout.tasks=2", "rollout.group_size=2", "rollout.max_turns=2",
         "eval.max_validation_tasks=2", "eval.max_test_tasks=2", "eval.temperatures=0")  # fmt: skip


def run(*command, cwd, **variables):
    own = ("PYTHONPATH", "VIRTUAL_ENV", "JAX_NUM_CPU_DEVICES", "JAX_COMPILATION_CACHE_DIR")
    env = {name: value for name, value in os.environ.items() if name not in own} | variables
    ended = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def find_python(version):
    """The first that starts. pyenv puts stand-ins on the PATH for versions that are not selected."""
    for folder in [os.path.dirname(sys.executable), *os.get_exec_path()]:
        python = shutil.which(f"python{version}", path=folder)
        if python and not subprocess.run([python, "-c", ""], capture_output=True).returncode:
            return python
    pytest.skip(f"there is no python{version} on the PATH")


class Environment:
    def __init__(self, version, folder):
        self.folder = folder
        run(uv.find_uv_bin(), "venv", "--python", find_python(version), "venv", cwd=folder)

    def pip(self, *arguments):
        return run(uv.find_uv_bin(), "pip", *arguments, "--python", "venv", cwd=self.folder)

    def versions(self):
        return {row["name"]: row["version"] for row in json.loads(self.pip("list", "--format=json"))}

    def check_that_tiny_trains(self):
        assert not [name for name in self.versions() if name.startswith(("torch", "keras", "tf-", "nvidia"))]
        assert {name for name in self.versions() if name.startswith("tensorflow")} <= {
            "tensorflow-datasets",
            "tensorflow-metadata",
        }
        program, cache = self.folder / "venv/bin/agent-rl", str(self.folder / "cache")
        command = (program, "train", "--config=tiny", "--workdir=run", *(f"--config.{key}" for key in BRIEF))
        assert "report.html" in run(*command, cwd=self.folder, XDG_CACHE_HOME=cache)
        page = (self.folder / "run/report.html").read_text()
        assert "<svg" in page and "function showEpisode" in page
        assert "quickstart" in run(program, "compare", "--help", cwd=self.folder)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new repository of the files that git would take from this checkout."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*author, "commit", "--message=All")):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, so that what is missing there is missing here."""
    folder = tmp_path_factory.mktemp("dist")
    run(uv.find_uv_bin(), "build", "--python", sys.executable, "--out-dir", folder, cwd=repository)
    return next(folder.glob("*.whl"))


def test_the_wheel_trains_on_the_oldest_python_and_packages(repository, wheel, tmp_path):
    environment = Environment("3.11", tmp_path)
    environment.pip("install", "--resolution=lowest-direct", "--requirements", repository / "pyproject.toml")
    before = environment.versions()
    assert before["jax"] == OLDEST_JAX
    environment.pip("install", wheel)
    assert before.items() < environment.versions().items()
    environment.check_that_tiny_trains()


def test_a_git_url_trains_on_the_newest_python_and_packages(repository, tmp_path):
    environment = Environment("3.12", tmp_path)
    environment.pip("install", f"git+{repository.as_uri()}")
    assert not environment.versions()["jax"].startswith("0.10.")
    environment.check_that_tiny_trains()


@pytest.mark.parametrize("version", ["3.11", "3.12"])
def test_a_supported_jax_is_left_alone(version, wheel, tmp_path):
    environment = Environment(version, tmp_path)
    environment.pip("install", f"jax=={OLDEST_JAX}")
    before = environment.versions()
    environment.pip("install", wheel)
    assert before.items() < environment.versions().items()


def test_a_newer_jax_and_its_flax_are_left_alone(wheel, tmp_path):
    environment = Environment("3.12", tmp_path)
    environment.pip("install", "jax==0.11.2", "flax==0.12.12")
    before = environment.versions()
    environment.pip("install", wheel)
    assert before.items() < environment.versions().items()
