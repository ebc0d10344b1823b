"""Begins a run folder as a copy of another up to one of its checkpoints."""

import contextlib
import os
import shutil
from typing import Any

from etils import epath

from agent_rl.config import Config
from agent_rl.data import storage
from agent_rl.data.runs import episode_files
from agent_rl.runs.store import folder
from agent_rl.runs.store.checkpoints import BASE, CheckpointId, Checkpoints
from agent_rl.versions import RUN_VERSION

_COPYING = ".copying"


def is_new(path: epath.Path) -> bool:
    """Whether it holds nothing, or only a copy that was cut short."""
    return (path / _COPYING).exists() or not path.exists() or (path.is_dir() and not any(path.iterdir()))


def branch(source: epath.Path, mark: CheckpointId, target: epath.Path, entries: dict[str, Any]) -> None:
    """Makes `target` what `source` was at `mark`, with these `entries` in its `config.json`."""
    header = folder.read_header(source)
    with storage.writing(target):
        storage.replace(target / _COPYING, "")
        for path in [path for path in target.iterdir() if path.name != _COPYING]:
            storage.remove_tree(path) if path.is_dir() else path.unlink()
        _link_checkpoints(Checkpoints(source), mark, target)
        logs = {name: folder.rows_until(source / name, mark) for name in folder.LOGS}
        for name, rows in logs.items():
            folder.replace_log(target / name, rows)
        tested = {(row["stage"], row["step"]) for row in logs["evals.jsonl"] if row.get("split") == "test"}
        for file in episode_files(source):
            is_past = CheckpointId(file.stage, file.step).order <= mark.order
            if (file.stage, file.step) in tested if file.split == "test" else is_past:
                _copy(file.path(source), file.path(target))
        names = ["model", "decisions", "targets.json"]
        for name in names + ["skills.json"] * (Checkpoints(source).marks()[-1:] == [mark]):
            if (source / name).exists():
                _copy(source / name, target / name)
        _drop_later_rounds(target, folder.read_config(source), mark)
        header |= {"first_version": folder.first_version(header), "format_version": RUN_VERSION}
        storage.write_document(target / "config.json", header | entries, RUN_VERSION)
        (target / _COPYING).unlink()


def _link_checkpoints(source: Checkpoints, mark: CheckpointId, target: epath.Path) -> None:
    """That of `mark`, the best up to it, the end of the warm start, and any frozen weights."""
    marks = [kept for kept in source.marks() if kept.order <= mark.order]
    wanted = {mark, *[kept for kept in marks if kept.stage == "warm_start"][-1:]}
    best = source.best(mark) if marks else mark
    names = [str(kept) for kept in marks if kept in (*wanted, best)]
    for name in names + [BASE] * (source.folder / BASE).exists():
        _copy(source.folder / name, Checkpoints(target).folder / name, link=True)
    if marks and best not in marks:
        Checkpoints(target).replace_best(mark, None)


def _drop_later_rounds(target: epath.Path, config: Config, mark: CheckpointId) -> None:
    """A later round of decisions was collected by weights that the copy has yet to reach."""
    steps = mark.step
    if mark.stage == config.stage:
        steps = config.warm_start.steps + mark.step * (config.method == "decision_sft")
    for number in range(1, config.decision.rounds):
        if number * config.decision.round_steps >= steps:
            (target / "decisions" / f"train-{number + 1}.jsonl").unlink(missing_ok=True)


def _copy(source: epath.Path, target: epath.Path, link: bool = False) -> None:
    """Only files that are never written in place may be linked."""
    if source.is_dir():
        for child in source.iterdir():
            _copy(child, target / child.name, link)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if link and not (storage.is_remote(source) or storage.is_remote(target)):
        with contextlib.suppress(OSError):  # Some file systems have no hard links.
            return os.link(source, target)
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer)
