"""Mirrors a run's rows to TensorBoard and, on request, to Weights & Biases."""

import dataclasses
import importlib.util
import os
import struct
import time
from collections.abc import Sequence
from typing import Any

from etils import epath
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from agent_rl import hosts, seeds
from agent_rl.config import Config
from agent_rl.data import storage
from agent_rl.errors import UsageError, missing_extra
from agent_rl.runs.store import folder, steering

_PLACE = ("step", "temperature", "trained_steps")
_LATER_KEYS = (
    "sft.format", "rewards.weights", "judge.rubric", "judge.model", "judge.mode", "judge.max_tokens",
    "rollout.cut_is_capped", "env.held_out", "env.split_seed", "eval.task_seed", "method_kwargs",
    "eval.top_k", "eval.top_p", "eval.min_p", "model.tool_syntax",
    "grpo.dual_clip", "grpo.entropy", "grpo.invalid_penalty", "teacher.top_k", "teacher.decay",
    "teacher.probe_every", "skills.pick", "routes.imitation", "routes.capacity", "routes.teacher_sees",
    "rollout.lag", "optimizer.moments", "sft.route_share",
)  # fmt: skip
"""Config keys that format version 1 did not have."""


def check_installed(config: Config) -> None:
    if config.records.wandb_project and not importlib.util.find_spec("wandb"):
        raise missing_extra("records.wandb_project", "wandb")


class MetricWriter:
    """The event file is written anew from the logs at each start, so a resumed run shows no step twice.

    tensorboardX's own writer is not used: it appends, and from a thread where a full disk goes unnoticed.
    """

    def __init__(self, workdir: epath.Path, config: Config, logged: Sequence[dict[str, Any]], after: int):
        """`after` is the number of steps before the method's."""
        self._after, self._wandb = after, None
        self._file = workdir / "tensorboard" / f"events.out.tfevents.{time.time_ns()}.agent_rl"
        self._unwritten: list[bytes] = []
        if not hosts.is_first():
            return
        with storage.writing(self._file.parent):
            storage.remove_tree(self._file.parent)
        events = b"".join(_event(*self._scalars(row)) for row in logged)
        storage.replace(self._file, _record(Event(file_version="brain.Event:2")) + events)
        if config.records.wandb_project:
            self._wandb = _start_wandb(workdir, config)

    def log(self, row: dict[str, Any]) -> None:
        if not hosts.is_first():
            return
        step, scalars = self._scalars(row)
        self._unwritten.append(_event(step, scalars))
        if not storage.is_remote(self._file):
            self.upload()
        if self._wandb:
            self._wandb.log({**scalars, "step": step})

    def upload(self) -> None:
        """An object store takes only the whole file, so it gets the new rows at each checkpoint."""
        events, self._unwritten = b"".join(self._unwritten), []
        if events:
            storage.append(self._file, events)

    def close(self) -> None:
        try:
            self.upload()
        finally:
            if self._wandb:
                self._wandb.finish()

    def _scalars(self, row: dict[str, Any]) -> tuple[int, dict[str, float]]:
        """The stages follow each other on one axis."""
        early = row["stage"] in ("executor", "base", "warm_start")
        step = row["step"] + (0 if early else self._after)
        section = f"{row['split']}_t{row['temperature']:g}" if "split" in row else row["stage"]
        section += "_executor" * (row["stage"] == "executor")
        return step, {
            f"{section}/{k}": v for k, v in row.items() if isinstance(v, int | float) and k not in _PLACE
        }


def _event(step: int, scalars: dict[str, float]) -> bytes:
    values = [{"tag": tag, "simple_value": float(value)} for tag, value in scalars.items()]
    return _record(Event(step=step, summary={"value": values}))


def _record(event: Any) -> bytes:
    """A TFRecord: the length and the data, each followed by its checksum."""
    event.wall_time = time.time()
    data = event.SerializeToString()
    parts = (struct.pack("<Q", len(data)), data)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)


def wandb_id(workdir: epath.Path, config: Config) -> str:
    """From the config that a run began with. It is the same in every release, so that its curves go on."""
    values = {key: value for key, value in steering.identity(config).items() if key not in _LATER_KEYS}
    return f"{seeds.derive(str(workdir), repr(values)):016x}"


def _start_wandb(workdir: epath.Path, config: Config) -> Any:
    import wandb

    try:
        run = wandb.init(
            project=config.records.wandb_project,
            name=workdir.name,
            id=wandb_id(workdir, steering.undone(config, folder.read_changes(workdir))),
            resume="allow",
            config=dataclasses.asdict(config),
            dir=None if storage.is_remote(workdir) else os.fspath(workdir),
        )
    except wandb.Error as error:
        raise UsageError(
            f"Weights & Biases did not start: {error} Run `wandb login`, set WANDB_MODE=offline, or unset "
            "records.wandb_project."
        ) from error
    run.define_metric("*", step_metric="step")
    return run
