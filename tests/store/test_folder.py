import contextlib
import os
import random
import shutil
import subprocess
import sys

import pytest

from agent_rl import Episode, Task
from agent_rl.errors import UsageError
from agent_rl.runs.setup import START
from agent_rl.runs.store.checkpoints import CheckpointId
from agent_rl.runs.store.folder import RunFolder
from tests import small
from tests.training import pod


@contextlib.contextmanager
def begun(path, resumed=START, tasks="tasks", **changes):
    with contextlib.closing(RunFolder(path, small.config(**changes))) as folder:
        folder.begin(tasks, "float32", resumed)
        yield folder


def log(folder, steps):
    for step in steps:
        folder.log_step({"stage": "grpo", "step": step, "loss": step / 7})
        for split in ("train", "validation", "test"):
            folder.log_episodes(CheckpointId("grpo", step), split, [(1.0, Episode(Task("a")))])
        folder.log_evals([{"stage": "grpo", "step": step, "split": "validation"}])


def test_a_clone_that_is_not_installed_can_begin_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr("agent_rl.runs.store.folder._PACKAGES", ("no_such_package",))
    with begun(tmp_path):
        assert '"no_such_package": "not installed"' in (tmp_path / "config.json").read_text()


def test_a_second_run_in_the_folder_is_refused_until_the_first_ends(tmp_path):
    early = RunFolder(tmp_path, small.config())  # It passed its checks while the folder was empty.
    with begun(tmp_path) as folder:
        log(folder, [1])
        with pytest.raises(UsageError, match="Another process is training"):
            RunFolder(tmp_path, small.config())
        with pytest.raises(UsageError, match="Another process is training"):
            early.begin("tasks", "float32", START)
    with begun(tmp_path, CheckpointId("grpo", 1)) as folder:
        assert len(folder.earlier_metrics) == 1


def test_only_how_a_run_is_carried_out_may_change(tmp_path):
    with begun(tmp_path):
        pass
    with begun(tmp_path, steps=9, records__keep_episodes=1):
        pass
    with pytest.raises(UsageError, match="seed was 0 and is now 1"), begun(tmp_path, seed=1):
        pass
    with pytest.raises(UsageError, match="tasks have changed"), begun(tmp_path, tasks="others"):
        pass


@pytest.mark.parametrize(
    ("name", "workdir", "message"),
    [("thesis.txt", ".", "other files"), ("file", "file", "is a file"), ("config.json", ".", "damaged")],
)
def test_what_is_no_run_is_left_alone(tmp_path, name, workdir, message):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match=message):
        RunFolder(tmp_path / workdir, small.config())
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_text() == "mine"


def test_a_log_cut_anywhere_after_the_checkpoint_is_rewound_to_it(tmp_path):
    with begun(tmp_path) as folder:
        log(folder, range(1, 6))
    whole = (tmp_path / "metrics.jsonl").read_bytes()
    kept = b"".join(whole.splitlines(keepends=True)[:3])
    for end in random.Random(0).sample(range(len(kept), len(whole)), 8):
        (tmp_path / "metrics.jsonl").write_bytes(whole[:end] + b"\0" * (end % 3))
        with begun(tmp_path, CheckpointId("grpo", 3)):
            assert (tmp_path / "metrics.jsonl").read_bytes() == kept
    assert [row["step"] for row in small.rows(tmp_path, "evals.jsonl")] == [1, 2, 3]
    assert sorted(int(path.stem[-6:]) for path in tmp_path.glob("episodes/*-train-*")) == [1, 2, 3]


@pytest.mark.parametrize("keep", [0, 1, 2])
def test_the_config_bounds_the_episodes_and_tests_always_stay(tmp_path, keep):
    with begun(tmp_path, records__keep_episodes=keep) as folder:
        log(folder, range(1, 5))
    for split, steps in {
        "train": range(5 - keep, 5),
        "validation": range(5 - keep, 5),
        "test": range(1, 5),
    }.items():
        assert sorted(int(path.stem[-6:]) for path in tmp_path.glob(f"episodes/*-{split}-*")) == list(steps)


FULL_DISK = """
import contextlib, pathlib, sys
from agent_rl import commands
from agent_rl.runs.store.checkpoints import Checkpoints

disk, config = pathlib.Path(sys.argv[1]), sys.argv[2]

def train(workdir):
    print("status", commands.main(["train", f"--config={config}", f"--workdir={workdir}"]))

def fill():
    with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))

def fill_at_step_two(self, name, *arguments, save=Checkpoints.begin_save):
    if name.step == 2:
        Checkpoints.begin_save = save
        fill()
    save(self, name, *arguments)

Checkpoints.begin_save = fill_at_step_two
train(disk / "run")
fill()
train(disk / "run")
(disk / "filler").unlink()
train(disk / "run")
train(disk.parent / "unbroken")
"""


@pytest.mark.slow
def test_a_run_on_a_disk_that_fills_says_so_and_resumes_once_there_is_room(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = 'mount -t tmpfs -o size=8m none "$0" && "$@" && cp -r "$0" "$0.copy"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("unshare cannot mount a small disk here")
    (tmp_path / "disk.copy").rmdir()
    config = small.config_file(tmp_path, steps=3, records__checkpoint_every=1)
    ended = subprocess.run(
        [*mounted, sys.executable, "-c", FULL_DISK, disk, config],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        cwd=pod.ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert [line[-1] for line in ended.stdout.splitlines() if line.startswith("status")] == list("2200"), (
        ended
    )
    assert ended.stderr.count("Free some space") == 2 and "Traceback" not in ended.stderr, ended.stderr
    assert "Resuming from step 1" in ended.stdout
    assert small.rows(tmp_path / "disk.copy/run") == small.rows(tmp_path / "unbroken")
