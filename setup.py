"""Ships configs/ in the wheel as data. Everything else is in pyproject.toml."""

import pathlib
import shutil

import setuptools
from setuptools.command.build_py import build_py


class BuildWithConfigs(build_py):
    def run(self) -> None:
        super().run()
        target = pathlib.Path(self.build_lib, "agent_rl", "configs")
        shutil.copytree("configs", target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))


setuptools.setup(cmdclass={"build_py": BuildWithConfigs})
