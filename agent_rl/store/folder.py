"""The run folder: its config, its lock and its logs. The first host writes, and the others wait for it."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from etils import epath

from agent_rl import hosts, presets
from agent_rl.analysis.runs import EpisodeFile, Row, episode_files, is_run
from agent_rl.config import Config
from agent_rl.data.json_stream import read_records
from agent_rl.episode import Episode
from agent_rl.errors import UsageError
from agent_rl.store import locks, storage
from agent_rl.store.checkpoints import Mark
from agent_rl.versions import RUN_VERSION

MAY_CHANGE = (
    "steps", "profile", "mesh.", "records.", "model.remat", "optimizer.pack_tokens", "rollout.concurrency",
    "rollout.cache_tokens", "env.isolation", "env.timeout", "skills.deadline", "endpoint.url",
    "endpoint.key_variable", "endpoint.timeout", "endpoint.retries", "endpoint.concurrency",
)  # fmt: skip
"""Keys, and sections, that change how a run is carried out but not what it is."""
_RETUNED = {"rollout.tasks": (4, 8), "optimizer.learning_rate": (2e-5, 1e-5), "grpo.step_weight": (None, 20)}
"""What the quickstart preset had in format version 1, and what it has now."""
_PACKAGES = ("agent_rl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers")


def identity(config: Config) -> dict[str, Any]:
    """The keys and values that a run must keep."""
    values = presets.flatten(dataclasses.asdict(config))
    return {key: value for key, value in values.items() if not key.startswith(MAY_CHANGE)}


def _agree(value: Any, what: str, cure: str) -> None:
    values = hosts.gather(value)
    if others := [host for host, other in enumerate(values) if other != values[0]]:
        raise UsageError(f"Host {others[0]} and host 0 see different {what}. {cure}")


def _replace_log(path: epath.Path, rows: Iterable[Row]) -> None:
    storage.replace(path, "".join(map(storage.json_line, rows)))


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # As when launch/train.py runs a clone.
        return "not installed"


def read_header(workdir: epath.Path) -> dict[str, Any]:
    try:
        header = storage.read_document(workdir / "config.json", latest=RUN_VERSION)
        if not isinstance(header.get("config"), dict):
            raise ValueError("it holds no config")
        return header
    except UsageError:
        raise
    except (ValueError, OSError) as error:
        raise UsageError(f"{workdir} is no run folder, or its config.json is damaged ({error}).") from None


def read_config(workdir: epath.Path) -> Config:
    return presets.resolve(read_header(workdir)["config"])


def _first_version(header: dict[str, Any]) -> int:
    return header.get("first_version", header.get("format_version", 1))


def as_begun(config: Config, workdir: epath.Path) -> Config:
    """`config` with the values that its preset had when the run began, so that the same command resumes."""
    if not (workdir / "config.json").exists() or _first_version(read_header(workdir)) != 1:
        return config
    old, new = identity(read_config(workdir)), identity(config)
    kept = [f"{key}={old[key]}" for key, change in _RETUNED.items() if (old[key], new[key]) == change]
    return presets.resolve(config, kept)


class RunFolder:
    """Nothing is written before `begin`, so a config that fails its checks leaves no folder behind."""

    def __init__(self, workdir: epath.PathLike, config: Config):
        self.path, self.config = storage.absolute(workdir), config
        self._lock = locks.Lease(self.path) if storage.is_remote(self.path) else locks.DiskLock(self.path)
        self.earlier_metrics: list[Row] = []
        """The rows from before this process began. Its own are not kept in memory."""
        self.evals: list[Row] = []
        _agree(dataclasses.asdict(config), "configs", "Give every host the same command and files.")
        try:
            hosts.on_first(self._claim)
            self._check_shared()
            self.config = as_begun(config, self.path)
        except BaseException:
            self.close()
            raise

    def begin(self, tasks: str, dtype: str, resumed: Mark) -> None:
        """Records the config, the `tasks` digest and the compute type, and drops logs after `resumed`."""
        _agree(tasks, "tasks", "Give every host the same task files, and generate tasks from a fixed seed.")
        _agree(dtype, "types for model.dtype=auto", "Set it to float32 or bfloat16.")
        hosts.on_first(lambda: self._begin(tasks, dtype))
        self._check_shared()
        self.earlier_metrics, self.evals = (
            self._rows_until(name, resumed) for name in ("metrics.jsonl", "evals.jsonl")
        )
        hosts.wait()
        self.write(lambda: self._rewind(resumed))

    def close(self) -> None:
        self._lock.release()

    def write(self, action: Callable[[], Any]) -> None:
        """Runs `action` on the first host, if the folder is still this run's. Every host must call it."""

        def locked() -> None:
            self._lock.hold()
            with storage.writing(self.path):
                action()

        hosts.on_first(locked)

    def log_step(self, row: Row) -> None:
        self.write(lambda: storage.append(self.path / "metrics.jsonl", storage.json_line(row)))

    def log_evals(self, rows: Sequence[Row]) -> None:
        """The rows of one evaluation appear together or not at all."""
        self.evals += rows
        self.write(lambda: _replace_log(self.path / "evals.jsonl", self.evals))

    def log_episodes(self, mark: Mark, split: str, episodes: Sequence[tuple[float, Episode]]) -> None:
        """Stores episodes with their temperatures. Of all but the tests, only the latest stay."""
        if self.config.records.keep_episodes or split == "test":
            self.write(lambda: self._store_episodes(mark, split, episodes))

    def _store_episodes(self, mark: Mark, split: str, episodes: Sequence[tuple[float, Episode]]) -> None:
        place = {"stage": mark.stage, "step": mark.step, "split": split}
        rows = ({**place, "temperature": t, **episode.to_record()} for t, episode in episodes)
        _replace_log(EpisodeFile(mark.stage, split, mark.step).path(self.path), rows)
        files = [file for file in episode_files(self.path) if file.split == split] if split != "test" else []
        for file in files[: -self.config.records.keep_episodes]:
            file.path(self.path).unlink()

    def _check_shared(self) -> None:
        cure = "Use a workdir on gs://, or on a file system that all hosts mount."
        _agree((self.path / "config.json").exists(), f"files in {self.path}", cure)

    def _claim(self) -> None:
        """Refuses a folder that holds anything but this run, or that another process is training in."""
        with storage.writing(self.path):
            if not self.path.exists():
                return
        if not self.path.is_dir():
            raise UsageError(f"The workdir {self.path} is a file. Name a folder.")
        if not (self.path / "config.json").exists():
            if any(not path.name.startswith(".") for path in self.path.iterdir()):
                raise UsageError(
                    f"The workdir {self.path} holds other files and no run. Choose an empty folder."
                )
            return
        old, new = identity(read_config(self.path)), identity(as_begun(self.config, self.path))
        changes = [f"{key} was {old[key]!r} and is now {new[key]!r}" for key in new if old[key] != new[key]]
        if changes:
            raise UsageError(
                f"{self.path} holds a run with another config: {'; '.join(changes[:5])}. Choose a new "
                f"workdir, or resume with --config={self.path / 'config.json'}."
            )
        self._lock.hold()

    def _begin(self, tasks: str, dtype: str) -> None:
        self._lock.hold()
        self._claim()  # Another run may have begun and ended here while this one was setting up.
        if is_run(self.path) and read_header(self.path).get("tasks") != tasks:
            raise UsageError(
                f"The tasks have changed since the run in {self.path} began. Restore them, or choose a new "
                f"workdir and go on from its weights with --config.model.name={self.path}."
            )
        versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
        first = _first_version(read_header(self.path)) if is_run(self.path) else RUN_VERSION
        header = {"config": dataclasses.asdict(self.config), "versions": versions, "tasks": tasks}
        storage.write_document(
            self.path / "config.json", header | {"dtype": dtype, "first_version": first}, RUN_VERSION
        )

    def _rows_until(self, name: str, mark: Mark) -> list[Row]:
        rows, path = [], self.path / name
        # A kill or a full disk may have cut the last line short.
        for _, row in read_records(path, lambda fault: None) if path.exists() else ():
            try:
                if Mark(row["stage"], row.get("trained_steps", row["step"])).order <= mark.order:
                    rows.append(row)
            except (KeyError, TypeError):
                continue
        return rows

    def _rewind(self, mark: Mark) -> None:
        for name, rows in (("metrics.jsonl", self.earlier_metrics), ("evals.jsonl", self.evals)):
            _replace_log(self.path / name, rows)
        for file in episode_files(self.path):
            if file.split != "test" and Mark(file.stage, file.step).order > mark.order:
                file.path(self.path).unlink()
