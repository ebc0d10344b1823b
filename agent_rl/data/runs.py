"""Reads run folders, finished or not, and groups them into arms."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from agent_rl import files
from agent_rl.config import stage_of
from agent_rl.data.json_stream import read_records
from agent_rl.data.logs import own
from agent_rl.episode import Episode
from agent_rl.errors import UsageError
from agent_rl.versions import FORMAT_VERSION, RUN_VERSION, check_version

MAX_DEPTH = 3
_EPISODE_FILE = re.compile(r"(?P<stage>.+)-(?P<split>train|validation|test)-(?P<step>\d{6,})\.jsonl")
_SEED_FOLDER = re.compile(r"seed_\d+")

Row = dict[str, Any]


def number(value: Any) -> float | None:
    """The value if it is a finite number. Logged values may be absent, null or NaN."""
    return value if isinstance(value, int | float) and abs(value) < 1e308 else None


@dataclasses.dataclass(frozen=True)
class EpisodeFile:
    """The episodes of one training step or one evaluation."""

    stage: str
    split: str
    step: int

    def path(self, folder: epath.Path) -> epath.Path:
        return folder / "episodes" / f"{self.stage}-{self.split}-{self.step:06d}.jsonl"


def episode_files(folder: epath.Path) -> list[EpisodeFile]:
    """Those that are still in a run folder, oldest first."""
    paths = (folder / "episodes").iterdir() if (folder / "episodes").exists() else ()
    names = (_EPISODE_FILE.fullmatch(path.name) for path in paths)
    found = [EpisodeFile(name["stage"], name["split"], int(name["step"])) for name in names if name]
    return sorted(found, key=lambda file: (stage_order(file.stage), file.step, file.split))


class StoredRun:
    """One run folder. Lines that cannot be read are skipped and named in `faults`."""

    def __init__(self, folder: epath.Path):
        self.folder = folder
        self.faults: list[str] = []
        header = self._object("config.json", RUN_VERSION)
        if not isinstance(header.get("config"), dict):
            raise UsageError(f"{folder / 'config.json'} is damaged, or agent-rl train did not write it.")
        self.config: dict[str, Any] = header["config"]
        self.versions: dict[str, str] = header.get("versions") or {}
        self.changes = changes_in(header, folder)
        self.metrics = self._rows("metrics.jsonl")
        self.evals = [row for row in self._rows("evals.jsonl") if number(row.get("temperature")) is not None]

    @property
    def seed(self) -> int:
        return self.config.get("seed") or 0

    @property
    def method(self) -> str:
        return stage_of(str(self.config.get("method")))

    def tests(self, stage: str) -> dict[float, Row]:
        """The stage's last test row at each temperature."""
        rows = (row for row in self.evals if row["stage"] == stage and row.get("split") == "test")
        return {float(row["temperature"]): row for row in rows}

    def results(self) -> dict[float, Row]:
        """The last stage's test rows. A run that has not got that far has none."""
        if self.config.get("steps") == 0 and self.evals:
            return self.tests(self.evals[-1]["stage"])
        return self.tests(self.method)

    def skills(self) -> list[Row]:
        if not (self.folder / "skills.json").exists():
            return []
        return [skill for skill in self._object("skills.json").get("skills") or () if isinstance(skill, dict)]

    def episodes(self, file: EpisodeFile) -> Iterator[tuple[float | None, Episode]]:
        """Each episode with its temperature. A file that was pruned has none."""
        path = file.path(self.folder)
        for line, record in read_records(path, self.faults.append) if path.exists() else ():
            try:
                episode = own.read(record)
                temperature = number(record.get("temperature"))
            except (ValueError, AttributeError) as error:
                self.faults.append(f"{path}:{line}: {error}")
            else:
                yield temperature, episode

    def _object(self, name: str, latest: int = FORMAT_VERSION) -> dict[str, Any]:
        path = self.folder / name
        value = next((value for _, value in read_records(path, self.faults.append)), None)
        if not isinstance(value, dict):
            return {}
        check_version(value.get("format_version"), path, latest)
        return value

    def _rows(self, name: str) -> list[Row]:
        path, rows = self.folder / name, []
        for line, row in read_records(path, self.faults.append) if path.exists() else ():
            if isinstance(row, dict) and isinstance(row.get("stage"), str) and type(row.get("step")) is int:
                rows.append(row)
            else:
                self.faults.append(f"{path}:{line}: the row has no stage or no step")
        return rows


def changes_in(header: dict[str, Any], folder: epath.Path) -> list[Row]:
    """The keys that were changed on resuming, oldest first."""
    changes, kinds = header.get("changes", []), {"stage": str, "step": int, "key": str}
    if not isinstance(changes, list) or not all(
        isinstance(change, dict)
        and {"old", "new"} <= change.keys()
        and all(type(change.get(name)) is kind for name, kind in kinds.items())
        for change in changes
    ):
        raise UsageError(
            f"The list of changes in {folder / 'config.json'} is damaged. Restore it from a copy."
        )
    return changes


def is_run(folder: epath.Path) -> bool:
    """A model's folder has a `config.json` too, but no version in it."""
    config = folder / "config.json"
    return config.exists() and b'"format_version"' in files.read_bytes(config, files.MAX_SETTINGS_BYTES)


def stage_order(stage: str) -> int:
    return {"executor": 0, "base": 0, "warm_start": 1}.get(stage, 2)


def load_arms(folders: Sequence[epath.PathLike]) -> dict[str, list[StoredRun]]:
    """The runs in and under these folders, by arm, in the order given.

    An arm is the `seed_N` folders under one parent, which names it, or runs that differ only in their seed.
    """
    found: dict[epath.Path, None] = {}
    for folder in folders:
        path = epath.Path(folder).expanduser()
        path = path if "://" in str(path) else path.resolve()
        if not path.is_dir():
            raise UsageError(f"There is no folder {folder}. Give a run's workdir, or a folder of runs.")
        runs = list(_run_folders(path, MAX_DEPTH))
        if not runs:
            raise UsageError(f"{folder} holds no runs. Give the workdir of agent-rl train or compare.")
        found.update(dict.fromkeys(runs))
    groups: dict[str, list[StoredRun]] = {}
    for run in map(StoredRun, found):
        in_study = _SEED_FOLDER.fullmatch(run.folder.name)
        key = str(run.folder.parent) if in_study else json.dumps({**run.config, "seed": 0}, sort_keys=True)
        if any(other.seed == run.seed for other in groups.get(key, ())):
            key = str(run.folder)  # A rerun is no independent draw.
        groups.setdefault(key, []).append(run)
    arms = [sorted(runs, key=lambda run: run.seed) for runs in groups.values()]
    return dict(zip(_names(arms), arms, strict=True))


def _run_folders(folder: epath.Path, depth: int) -> Iterator[epath.Path]:
    if is_run(folder):
        yield folder
    elif depth:
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _run_folders(child, depth - 1)


def _names(arms: Sequence[Sequence[StoredRun]]) -> list[str]:
    """For each arm, the plainest name that no other arm could have."""
    choices = []
    for runs in arms:
        folder = runs[0].folder
        if _SEED_FOLDER.fullmatch(folder.name):
            plain = [folder.parent.name, "/".join(folder.parts[-3:-1])]
        else:
            plain = [runs[0].method] * (len(runs) > 1) + [folder.name, "/".join(folder.parts[-2:])]
        choices.append([*plain, str(folder)])
    taken = [name for names in choices for name in set(names)]
    return [next((name for name in names if taken.count(name) == 1), names[-1]) for names in choices]
