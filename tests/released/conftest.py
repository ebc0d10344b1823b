import pathlib
import tarfile

import pytest


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Works in a new copy of what the released version wrote."""
    with tarfile.open(pathlib.Path(__file__).parent / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path
