"""Settings that must be in place before JAX or a cloud library loads, and fixtures for all tests."""

import os
import pathlib
import tarfile

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["GCSFS_NO_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
# Tests compile many small programs and run each briefly, and many compile the same ones.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(pathlib.Path(__file__).parents[1] / "build/jax-cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")


@pytest.fixture(scope="session")
def test_data():
    """The folder of public Sokoban levels and JATS articles."""
    folder = os.environ.get("AGENT_RL_TEST_DATA")
    if not folder or not os.path.isdir(folder):
        pytest.skip("set AGENT_RL_TEST_DATA to a folder with boxoban/, jats/ and jats-dtd/")
    return pathlib.Path(folder).resolve()


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Works in a new copy of what the released version wrote."""
    with tarfile.open(pathlib.Path(__file__).parent / "released/stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path
