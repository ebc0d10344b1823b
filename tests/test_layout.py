"""Imports point one way, and the built-in methods are written on the public API."""

import ast
import pathlib
import subprocess
import sys

import pytest

import agent_rl
from agent_rl.config import METHODS

PACKAGE = pathlib.Path(agent_rl.__file__).parent
LAYERS = ["chat", "data", "analysis", "envs", "model", "sampling", "learning", "serving", "rollout", "runs"]
LAYERS += ["methods", "planning", "commands"]


def imported(path):
    """The first name after `agent_rl` in each import, wherever in the file it stands."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                if parts[0] == "agent_rl" and parts[1:]:
                    yield parts[1]


def rank(name):
    """Top-level modules come first. A public name is where its home is."""
    name = agent_rl._HOMES.get(name, name).partition(".")[0]
    return LAYERS.index(name) if name in LAYERS else -1


def test_every_package_imports_only_from_those_before_it():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    upward = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__main__.py"})
        for name in imported(path)
        if rank(name) > rank(path.relative_to(PACKAGE).parts[0])
    ]
    assert not upward


def test_learning_knows_no_config():
    assert not {name for path in PACKAGE.glob("learning/*.py") for name in imported(path)} & {
        "config",
        "presets",
    }


@pytest.mark.parametrize("spec", METHODS.values())
def test_a_built_in_method_reaches_the_trainer_through_public_names_only(spec):
    path = PACKAGE.parent / (spec.partition(":")[0].replace(".", "/") + ".py")
    assert not set(imported(path)) & {"model", "sampling", "learning", "rollout", "runs"}


def test_readers_environments_and_analysis_load_no_jax():
    names = ["data.tasks", "data.datasets", "data.runs", "analysis.report", "envs.contract", "envs.desk"]
    code = f"import sys, {', '.join(f'agent_rl.{name}' for name in names)}; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
