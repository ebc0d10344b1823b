"""Run folders on gs://. The clients read their endpoints once, so each use is a process of its own."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from agent_rl.data import storage
from agent_rl.errors import UsageError
from agent_rl.model import load_pretrained
from agent_rl.runs.models import load_model
from tests import small
from tests.training import pod

pytest.importorskip("google_crc32c", reason="install the gcs extra")

from tests.store.object_store import BUCKET, ObjectStore

RUN = f"gs://{BUCKET}/runs/a"


@pytest.fixture
def store(tmp_path):
    with ObjectStore() as store:
        store.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("GOOGLE_")
        } | store.variables(tmp_path)
        yield store
        store.shutdown()
    assert not store.unsupported


def python(store, program, *arguments):
    ended = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)],
        env=store.environment,
        cwd=pod.ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_another_kind_of_store_is_refused():
    with pytest.raises(UsageError, match="Mount its store"):
        storage.absolute("ftp://somewhere/run")


READ_BACK = """
import sys
from agent_rl import commands
from agent_rl.model import export
from agent_rl.runs.models import load_model

run, report = sys.argv[1:]
assert commands.main(["report", run, f"--out={report}"]) == 0
export(load_model(run, step="last"), run + "-exported")
"""


@pytest.mark.slow
def test_a_pod_trains_resumes_reports_and_exports_there(store, tmp_path):
    config = small.config_file(tmp_path, **pod.SETTINGS, records__keep_checkpoints=1, profile=True)
    killed = pod.train(config, RUN, {"kill": 4}, {}, environment=store.environment)
    assert killed[0].status == -signal.SIGKILL, killed
    assert len(small.rows(store.download("runs/a/", tmp_path / "killed"))) == 3
    assert "runs/a/.lock" in store.objects

    resumed = pod.train(config, RUN, {}, {}, environment=store.environment)
    assert [host.status for host in resumed] == [0, 0], resumed
    assert "Resuming from step 2" in resumed[0].out
    python(store, READ_BACK, RUN, tmp_path / "report.html")

    on_disk, copy = tmp_path / "on_disk", store.download("runs/a/", tmp_path / "copy")
    assert [host.status for host in pod.train(config, on_disk, {}, {})] == [0, 0]
    for name in ("metrics.jsonl", "evals.jsonl"):
        assert small.rows(copy, name) == small.rows(on_disk, name)
    for folder in ("checkpoints", "episodes", "model"):
        assert sorted(os.listdir(copy / folder)) == sorted(os.listdir(on_disk / folder))
    assert len(os.listdir(copy / "tensorboard")) == 1 and not (copy / ".lock").exists()
    assert list(copy.glob("profile/**/*.xplane.pb"))
    assert all("skill_sd" in (folder / "report.html").read_text() for folder in (copy, tmp_path))

    exported = load_pretrained(store.download("runs/a-exported/", tmp_path / "exported"))
    expected = load_model(on_disk, step="last")
    np.testing.assert_array_equal(small.flat(exported.variables), small.flat(expected.variables))


REFUSALS = """
import json, sys
import jax.numpy as jnp
from agent_rl.errors import UsageError
from agent_rl.data import storage
from agent_rl.runs.store import locks
from agent_rl.runs.store.checkpoints import Checkpoints, CheckpointId
from agent_rl.runs.store.folder import RunFolder
from tests import small

def refusal(action):
    try:
        action()
    except UsageError as error:
        return str(error)

def begin(workdir):
    folder = RunFolder(workdir, small.config())
    folder.begin("tasks", "float32", CheckpointId("base", 0))
    return folder

locks.RENEW_SECONDS = 0.5
folder = begin(sys.argv[1])
said = {"second": refusal(lambda: begin(sys.argv[1])), "bucket": refusal(lambda: begin("gs://absent/run"))}
checkpoints, arrays = Checkpoints(folder.path), {"trainable": jnp.ones(4)}
checkpoints.save(CheckpointId("grpo", 1), arrays, {})
said["save"] = refusal(lambda: checkpoints.save(CheckpointId("grpo", 2), arrays, {}))
said["marks"] = [mark.step for mark in checkpoints.marks()]
folder.close()

locks.RENEW_SECONDS = 600
folder = begin(sys.argv[1])
storage.replace(folder.path / ".lock", "another")
said["overtaken"] = refusal(lambda: folder.log_step({"stage": "grpo", "step": 1}))
print(json.dumps(said))
"""


@pytest.mark.slow
def test_a_second_run_a_missing_bucket_and_a_refused_write_are_named(store):
    store.forbidden = "grpo-000002/arrays/ocdbt"
    said = json.loads(python(store, REFUSALS, RUN))
    assert "Another process is training" in said["second"]
    assert "Another process is training" in said["overtaken"]
    assert "Check the bucket" in said["bucket"] and "Check the bucket" in said["save"]
    assert said["marks"] == [1]
    assert store.objects["runs/a/metrics.jsonl"][1] == b""
