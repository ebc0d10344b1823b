import contextlib
import importlib.util
import json
import os

import pytest
from etils import epath

from agent_rl.errors import UsageError
from agent_rl.runs.store import boards
from tests import small

ROWS = [
    {"stage": "base", "step": 0, "trained_steps": 0, "split": "test", "temperature": 0.7, "success": 0.25},
    {"stage": "warm_start", "step": 5, "loss": 2.0},
    {"stage": "grpo", "step": 1, "loss": 0.5, "interval": [0, 1], "lift": None, "fault": "text"},
    {"stage": "grpo", "step": 2, "loss": 0.25},
]


def mirror(workdir, logged, rows, **changes):
    config = small.config(warm_start__steps=5, **changes)
    with contextlib.closing(
        boards.MetricWriter(epath.Path(workdir), config, logged, config.warm_start.steps)
    ) as mirrored:
        for row in rows:
            mirrored.log(row)


def test_tensorboard_reads_each_step_once_after_a_resume(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    mirror(tmp_path, [], [*ROWS[:3], {"stage": "grpo", "step": 2, "loss": 99.0}])
    mirror(tmp_path, ROWS[:3], ROWS[3:])
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]} == {
        "test_t0.7/success": [(0, 0.25)],
        "warm_start/loss": [(5, 2.0)],
        "grpo/loss": [(6, 0.5), (7, 0.25)],
    }


def test_a_missing_wandb_names_its_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    boards.check_installed(small.config())
    with pytest.raises(UsageError, match="wandb extra"):
        boards.check_installed(small.config(records__wandb_project="agents"))


def history(path):
    """The rows of an offline run's file, which is a LevelDB log. These are too short to span its blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, rows = path.read_bytes()[7:], []
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        items, data = Record.FromString(data[7:end]).history.item, data[end:]
        row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
        rows.append({key: value for key, value in row.items() if not key.startswith("_")})
    return [row for row in rows if row]


@pytest.mark.slow
def test_wandb_gets_every_row_under_one_id_across_a_resume(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    assert os.environ["WANDB_MODE"] == "offline"
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_X_DISABLE_MACHINE_INFO", "true")  # Its monitors look for a cloud's metadata.
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    try:
        mirror(tmp_path, [], ROWS[:3], records__wandb_project="agents")
        (first,) = tmp_path.glob("wandb/offline-run-*")
        first.rename(first.with_name("offline-run-0"))  # Its name has the time, in whole seconds.
        mirror(tmp_path, ROWS[:3], ROWS[3:], records__wandb_project="agents", steps=9, rollout__concurrency=4)
    finally:
        wandb.teardown()
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    assert history(files[0]) + history(files[1]) == [
        {"step": 0, "test_t0.7/success": 0.25},
        {"step": 5, "warm_start/loss": 2.0},
        {"step": 6, "grpo/loss": 0.5},
        {"step": 7, "grpo/loss": 0.25},
    ]
