import json
import os
import pathlib
import socket
import subprocess
import sys

import pytest

from tests.checkpoints import reference_logprobs, write_checkpoint
from tests.model.helpers import IDS, assert_close


@pytest.mark.slow
def test_two_hosts_each_hold_half_the_weights_and_export_together(tmp_path):
    # The embedding is nearly all of this model, so a host that read it whole would show it in its peak.
    folder = write_checkpoint(tmp_path / "model", "qwen3", vocab_size=65536)
    size = (folder / "model.safetensors").stat().st_size
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.model.host", str(port), index, folder, tmp_path / "out"],
            env=environment,
            cwd=pathlib.Path(__file__).parents[2],
            stdout=subprocess.PIPE,
        )
        for index in "01"
    ]
    try:
        outputs = [host.communicate(timeout=240)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    reports = [json.loads(output.splitlines()[-1]) for output in outputs]
    for report in reports:
        assert report["held"] == pytest.approx(size / 2, rel=0.01)
        assert report["peak"] < 0.6 * size
        assert_close(report["scores"], reference_logprobs(tmp_path / "out", IDS))
    assert "not an empty folder" in reports[0]["refusal"]
    assert "The first host could not write" in reports[1]["refusal"]
