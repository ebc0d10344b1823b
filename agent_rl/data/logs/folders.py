"""Finds the logs in a folder, and the outcome that Harbor keeps in a file beside them."""

import functools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from agent_rl import files
from agent_rl.data import parquet
from agent_rl.data.json_stream import MAX_RECORD_CHARACTERS
from agent_rl.data.logs import openhands
from agent_rl.data.logs.interface import FAULTS, Record

SUFFIXES = (".jsonl", ".json", ".ndjson", ".traj", ".eval", parquet.SUFFIX)
_OF_CLAUDE_CODE = re.compile(r"agent-.*\.meta\.json|sessions-index\.json")
_EVENT = re.compile(r"(?:event-)?(\d+)(?:-[\w-]+)?\.json")
_OF_A_JOB = ("config.json", "result.json", "lock.json")


def logs(folder: epath.Path) -> Iterator[epath.Path]:
    """The files under a folder, but for those that a known layout keeps beside its logs.

    A folder in which OpenHands has a file for each event is one log.
    """
    trial, last = functools.lru_cache(maxsize=64)(_trial_around), None
    holds_events = functools.lru_cache(maxsize=64)(_holds_events)
    for path in files.walk(folder, _logs_within):
        if holds_events(path.parent):
            if last != (last := path.parent):
                yield last
            continue
        name = path.name.lower().removesuffix(".gz")
        if not name.endswith(SUFFIXES) or _OF_CLAUDE_CODE.fullmatch(name):
            continue
        if root := trial(path.parent, folder):
            is_log = _is_log_of_trial(path, root)
        elif name in _OF_A_JOB:
            is_log = not any(map(_is_trial, path.parent.iterdir()))
        else:
            is_log = name != "metadata.json" or not (path.parent / "results.jsonl").exists()  # Of verifiers.
        if is_log:
            yield path


def _logs_within(folder: epath.Path) -> epath.Path:
    if (folder / "config.json").exists() and (folder / "episodes").is_dir():  # A run of this library.
        return folder / "episodes"
    return folder / "events" if _holds_events(folder / "events") else folder


def _holds_events(folder: epath.Path) -> bool:
    try:
        found = events(folder) if folder.name == "events" and folder.is_dir() else []
        return bool(found) and openhands.is_event(_object(found[0]))
    except (ValueError, RecursionError):
        return False


def events(folder: epath.Path) -> list[epath.Path]:
    """The files of a conversation of OpenHands, in their order. There are none if it holds other logs too."""
    paths = [path for path in files.walk(folder) if path.name.endswith(SUFFIXES)]
    numbers = {path: int(match[1]) for path in paths if (match := _EVENT.fullmatch(path.name))}
    return sorted(numbers, key=numbers.__getitem__) if len(numbers) == len(paths) else []


def _object(path: epath.Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file. A ValueError says it is damaged."""
    if not path.exists():
        return {}
    value = json.loads(files.read_bytes(path, MAX_RECORD_CHARACTERS, "Move it away."))
    return value if isinstance(value, dict) else {}


def _is_trial(folder: epath.Path) -> bool:
    if not ((folder / "agent").is_dir() or (folder / "steps").is_dir()):
        return False
    try:
        return any("trial_name" in _object(folder / name) for name in ("config.json", "result.json"))
    except (ValueError, RecursionError):
        return False


def _trial_around(folder: epath.Path, top: epath.Path) -> epath.Path | None:
    """The trial of Harbor that a folder is in, at or below `top`."""
    while not _is_trial(folder):
        if folder in (top, folder.parent):
            return None
        folder = folder.parent
    return folder


def _is_log_of_trial(path: epath.Path, trial: epath.Path) -> bool:
    """An agent's own logs tell the same as the trajectory, so they are read only where there is none."""
    parts = path.parts[len(trial.parts) :]
    depth = 3 if parts[0] == "steps" else 1
    if parts[depth - 1 : depth] != ("agent",):
        return False
    return (
        parts[depth].startswith("trajectory.")
        or not trial.joinpath(*parts[:depth], "trajectory.json").exists()
    )


def outcome(log: epath.Path) -> Record:
    """What `result.json` says of a log in a trial of Harbor. A ValueError says that the file is damaged."""
    if not log.name.startswith("trajectory.") or (folder := log.resolve().parent).name != "agent":
        return {}
    step = folder.parent.name if folder.parent.parent.name == "steps" else None
    path = (folder.parent.parent.parent if step else folder.parent) / "result.json"
    try:
        result = _object(path)
        if "task_name" not in result:
            return {}
        graded = next((one for one in result.get("step_results") or () if one["step_name"] == step), result)
        rewards = (graded.get("verifier_result") or {}).get("rewards") or {}
        reward = next(iter(rewards.values())) if len(rewards) == 1 else rewards.get("reward")
        if reward is not None and not math.isfinite(reward):
            raise ValueError(f"the reward is {reward}")
    except FAULTS as error:
        raise ValueError(f"its outcome cannot be read from {path} ({error})") from error
    completion = reward if reward is not None and 0 <= reward <= 1 else None
    return {"id": result["task_name"], "reward": reward, "completion": completion}
