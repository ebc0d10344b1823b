import pytest

from agent_rl.runs.training import train
from tests import small


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    """A finished run with checkpoints at steps 1 to 3. Tests must leave it as it is."""
    workdir = tmp_path_factory.mktemp("run") / "run"
    changes = {
        "records__checkpoint_every": 1,
        "records__keep_checkpoints": 3,
        "optimizer__learning_rate": 1e-2,
    }
    train(small.config(method="sft", steps=3, eval__max_test_tasks=3, eval__samples=2, **changes), workdir)
    return workdir
