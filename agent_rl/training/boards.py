"""Mirrors a run's rows to TensorBoard and, on request, to Weights & Biases."""

import dataclasses
import importlib.util
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import tensorboardX
from etils import epath

from agent_rl import hosts, seeds
from agent_rl.config import Config
from agent_rl.errors import UsageError
from agent_rl.training import storage

_PLACE = ("step", "temperature", "trained_steps")


def check_installed(config: Config) -> None:
    if config.records.wandb_project and not importlib.util.find_spec("wandb"):
        raise UsageError(
            'records.wandb_project needs the wandb extra: pip install ".[wandb]" in the checkout.'
        )


class Boards:
    """The event file is written anew from the logs at each start, so a resumed run shows no step twice."""

    def __init__(self, workdir: epath.Path, config: Config, logged: Sequence[dict[str, Any]]):
        self._config, self._target = config, workdir / "tensorboard"
        self._writer = self._wandb = self._staging = None
        if not hosts.is_first():
            return
        with storage.writing(self._target):
            self._target.rmtree(missing_ok=True)
            self._staging = tempfile.TemporaryDirectory() if storage.is_remote(workdir) else None
            local = self._staging.name if self._staging else os.fspath(self._target)
            self._writer = tensorboardX.SummaryWriter(local, flush_secs=10)
        for row in logged:
            self.log(row)
        if config.records.wandb_project:
            import wandb

            self._wandb = wandb.init(
                project=config.records.wandb_project,
                name=workdir.name,
                id=f"{seeds.derive(str(workdir), repr(dataclasses.replace(config, steps=0))):016x}",
                resume="allow",
                config=dataclasses.asdict(config),
                dir=local,
            )
            self._wandb.define_metric("*", step_metric="step")

    def log(self, row: dict[str, Any]) -> None:
        """The stages follow each other on one axis."""
        if not self._writer:
            return
        step = row["step"] + (0 if row["stage"] in ("base", "warm_start") else self._config.warm_start.steps)
        section = f"{row['split']}_t{row['temperature']:g}" if "split" in row else row["stage"]
        scalars = {
            f"{section}/{k}": v for k, v in row.items() if isinstance(v, int | float) and k not in _PLACE
        }
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)
        if self._wandb:
            self._wandb.log({**scalars, "step": step})

    def upload(self) -> None:
        """An object store cannot be appended to, so it gets the whole file at each checkpoint."""
        if self._writer and self._staging:
            self._writer.flush()
            with storage.writing(self._target):
                for path in epath.Path(self._staging.name).glob("events.*"):
                    (self._target / path.name).write_bytes(path.read_bytes())

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self.upload()
        if self._wandb:
            self._wandb.finish()
        if self._staging:
            self._staging.cleanup()
