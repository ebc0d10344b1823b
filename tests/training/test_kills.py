import json
import os
import subprocess
import sys

import pytest

from tests.training import pod


@pytest.mark.slow
def test_a_run_that_meets_each_kind_of_fault_ends_like_an_unbroken_one():
    ended = subprocess.run(
        [sys.executable, "-m", "benchmarks.kills", "--faults=13", "--set=rollout.lag=1"],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        cwd=pod.ROOT,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    result = json.loads(ended.stdout)
    assert (
        len(result["faults"]) == 13
        and result["problems"] == result["differences"] == []
        and result["compared"] > 10
    )
    assert len(result["checkpoints"]) <= 5  # The warm start's end, and the two latest with their best.
