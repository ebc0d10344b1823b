"""Finds the config to go on with, in a run's own folder or in a fork of it."""

from collections.abc import Sequence

from etils import epath

from agent_rl import hosts, presets
from agent_rl.config import Config
from agent_rl.data import storage
from agent_rl.errors import UsageError
from agent_rl.runs.contract import load_method
from agent_rl.runs.store import folder, forks, steering
from agent_rl.runs.store.checkpoints import CheckpointId, Checkpoints

_SNAPSHOT_KEYS = {"reference": "grpo.kl", "teacher": "teacher.sync_every"}


def stored_config(workdir: epath.PathLike, overrides: Sequence[str]) -> Config:
    if not folder.is_run(path := storage.absolute(workdir)):
        raise UsageError(f"{path} holds no run to resume. To begin one, name a config, as in --config=tiny.")
    return presets.resolve(folder.read_config(path), overrides)


def check_checkpoint(workdir: epath.Path, mark: CheckpointId, config: Config) -> None:
    """Refuses a config that cannot go on from this checkpoint."""
    if mark.stage != config.stage:
        return
    if mark.step > config.steps:
        raise UsageError(f"The run in {workdir} is at step {mark.step}. Set steps to that or more.")
    old, saved = folder.read_config(workdir), Checkpoints(workdir).state(mark)["checksums"]
    for name in load_method(config).snapshots:
        if name not in saved:
            keys = steering.differences(old, config).keys() & {_SNAPSHOT_KEYS.get(name, "")}
            change = steering.describe(keys, old, config) or "The method has changed"
            cause = f"{change}. That needs {name} weights, and the run in {workdir} has kept none."
            raise steering.refusal(cause, workdir, old, config)


def fork(run: epath.PathLike, step: str, workdir: epath.PathLike, overrides: Sequence[str]) -> Config:
    """Begins `workdir` at a checkpoint of `run`, unless it has begun so already. Returns its config."""
    source, target = storage.absolute(run), storage.absolute(workdir)
    asked = {"run": str(source), "asked": step}
    if not any(hosts.gather(forks.is_new(target))):
        origin = folder.read_header(target).get("fork", {}) if folder.is_run(target) else {}
        if not asked.items() <= origin.items():
            raise UsageError(
                f"{target} is neither empty nor the fork of {source} at --step={step}. Choose a new workdir."
            )
        return stored_config(target, overrides)
    if not folder.is_run(source):
        raise UsageError(f"{source} is no run folder, so it cannot be forked.")
    if source in target.parents:
        raise UsageError(f"The workdir {target} lies within the run {source}. Choose one outside it.")
    config, mark = stored_config(source, overrides), _choose(Checkpoints(source), step)
    steering.check_keys(source, folder.read_config(source), config)
    check_checkpoint(source, mark, config)
    entries = {"fork": asked | {"stage": mark.stage, "step": mark.step}}
    hosts.wait()
    hosts.on_first(lambda: forks.branch(source, mark, target, entries))
    return config


def _choose(checkpoints: Checkpoints, step: str) -> CheckpointId:
    if step != "warm_start":
        return checkpoints.choose(step)
    workdir = checkpoints.folder.parent
    if (end := CheckpointId(step, folder.read_config(workdir).warm_start.steps)) not in checkpoints.marks():
        raise UsageError(f"The run {workdir} has no finished warm start. Choose best, last or a number.")
    return end
