"""The notebooks are stored clean, agree on how they install and report, and run."""

import html
import json
import pathlib
import subprocess
import sys
import types

import jax
import pytest

import agent_rl

NOTEBOOKS = sorted((pathlib.Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
SMALLER = """
preset = "tiny" if preset == "quickstart" else preset
overrides += [
    "model.scratch.width=16", "model.scratch.mlp_width=32", "model.scratch.layers=1", "steps=2",
    "warm_start.steps=2", "rollout.tasks=2", "rollout.group_size=2", "rollout.max_turns=2",
    "rollout.max_reply_tokens=4", "eval.max_validation_tasks=2", "eval.max_test_tasks=2",
    "eval.temperatures=0",
    "decision.states=16", "decision.rounds=1", "decision.batch_size=4", "decision.gate_sweep=0",
]
"""
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(path):
    return json.loads(path.read_text(encoding="utf-8"))["cells"]


def place(path, tag):
    (index,) = (n for n, cell in enumerate(cells(path)) if tag in cell["metadata"].get("tags", ()))
    return index


def source(path, tag):
    return "".join(cells(path)[place(path, tag)]["source"])


@each_notebook
def test_it_has_no_outputs_and_the_same_shared_cells_as_the_others(path):
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells(path))
    assert all(source(path, tag) == source(NOTEBOOKS[0], tag) for tag in ("install", "report"))
    assert path.read_text(encoding="utf-8").count("REPOSITORY = ") == 1


@pytest.mark.parametrize(
    ("present", "requirement"),
    [("", "agent_rl"), ("nvidia-smi", "agent_rl[cuda]"), ("libtpu", "agent_rl[tpu]"), ("agent_rl", None)],
)
def test_what_is_installed_suits_the_machine(monkeypatch, present, requirement):
    commands = []
    lines = source(NOTEBOOKS[0], "install").splitlines()
    lines = ['REPOSITORY = "file:///a b"' if line.startswith("REPOSITORY =") else line for line in lines]

    def run(command, **options):
        commands.append(command)
        return subprocess.CompletedProcess(command, 0)

    with monkeypatch.context() as patch:
        for finder in ("importlib.util.find_spec", "shutil.which"):
            patch.setattr(finder, lambda name: name == present)
        patch.setattr(subprocess, "run", run)
        exec("\n".join(lines), {})
    pip = [sys.executable, "-m", "pip", "install", f"{requirement} @ git+file:///a b"]
    assert commands == ([pip] if requirement else [])


@each_notebook
@pytest.mark.parametrize(
    ("hardware", "capability", "dtype"),
    [("cpu", None, "auto"), ("gpu", "7.5", "float32"), ("gpu", "8.9", "auto"), ("tpu", None, "auto")],
)
def test_each_size_is_a_valid_config(monkeypatch, path, hardware, capability, dtype):
    device = types.SimpleNamespace(device_kind=hardware, compute_capability=capability)
    monkeypatch.setattr(jax, "default_backend", lambda: hardware)
    monkeypatch.setattr(jax, "devices", lambda: [device])
    names = {}
    exec(source(path, "sizes"), names)
    config = agent_rl.load_config(names["preset"], names["overrides"])
    assert hardware == "cpu" or config.model.dtype == dtype


@pytest.mark.slow
@each_notebook
def test_it_runs_and_shows_curves_and_episodes(path, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))  # A user's own `python3` kernel would come first.
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    notebook.cells[place(path, "sizes")].source += SMALLER
    if path.stem == "quickstart":  # As its text suggests.
        notebook.cells[place(path, "sizes")].source += 'overrides.append("method=skill_sd")'
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [out.text for out in outputs if out.output_type == "stream" and "Error" in out.text]
    assert any("After training" in output.get("data", {}).get("text/plain", "") for output in outputs)
    (frame,) = notebook.cells[place(path, "report")].outputs
    page = html.unescape(frame.data["text/html"])
    assert "<svg" in page and '"role":"assistant"' in page
    if path.stem == "quickstart":
        assert list(tmp_path.glob("runs/*_model/*.safetensors"))
    if path.stem == "decision_model":
        assert "find_order" in notebook.cells[-1].outputs[0].text
