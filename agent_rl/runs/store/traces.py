"""Writes a JAX trace into a run folder."""

import contextlib
import pathlib
import tempfile
from collections.abc import Iterator

import jax
from etils import epath

from agent_rl import hosts
from agent_rl.data import storage


@contextlib.contextmanager
def tracing(folder: epath.Path) -> Iterator[None]:
    """The profiler writes only to a disk. Each host's trace has that host's name."""
    with tempfile.TemporaryDirectory() as staging:
        with jax.profiler.trace(staging):
            yield
        for path in pathlib.Path(staging).rglob("*"):
            if path.is_file():
                storage.replace(folder / path.relative_to(staging), path.read_bytes())
    hosts.wait()
