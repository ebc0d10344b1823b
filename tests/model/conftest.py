import functools
import shutil

import pytest

from tests.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    """A family's checkpoint, shared between tests."""
    return functools.cache(lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def copy_of(checkpoint_of, tmp_path):
    """A family's checkpoint that the test may change."""
    return lambda family: shutil.copytree(checkpoint_of(family), tmp_path / family)
