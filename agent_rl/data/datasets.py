"""Writes and reads sets of episodes: JSON Lines, or `tfds:NAME` for tensorflow-datasets."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from etils import epath

from agent_rl.data import storage
from agent_rl.data.json_stream import OnBadLine
from agent_rl.data.logs.reader import read_episodes
from agent_rl.data.logs.shapes import Shapes
from agent_rl.data.tasks import plain, tfds_rows
from agent_rl.episode import Episode
from agent_rl.errors import UsageError, describe

_TFDS = "tfds:"


def location(name: str) -> epath.Path:
    """The file or folder that `write` fills."""
    if not name.startswith(_TFDS):
        if not name.endswith(".jsonl"):
            raise UsageError(f"Episodes go to FILE.jsonl or to tfds:NAME, not to {name}.")
        return storage.absolute(name)
    import tensorflow_datasets as tfds  # Slow to import, and seldom needed.

    name = name.removeprefix(_TFDS)
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise UsageError(f"A dataset's name has lower-case letters, digits and _ only, unlike {name!r}.")
    if name in tfds.list_builders(with_community_datasets=False):
        raise UsageError(f"The catalogue of tensorflow-datasets already has a {name}. Choose another name.")
    return storage.absolute(tfds.core.constants.get_default_data_dir()) / name


def write(name: str, episodes: Callable[[], Iterable[Episode]]) -> None:
    """Replaces the set. The episodes are streamed, so they need not fit in memory."""
    path = location(name)
    if not name.startswith(_TFDS):
        return write_lines(path, (storage.json_line(episode.to_record()) for episode in episodes()))
    with storage.writing(path):
        _write_tfds(path, episodes)


def write_lines(path: epath.Path, lines: Iterable[str]) -> None:
    """Readers see the old file or the new one."""
    with storage.writing(path):
        partial = path if storage.is_remote(path) else path.with_name(f".{path.name}.partial")
        try:
            with partial.open("wb") as file:
                for line in lines:
                    file.write(line.encode())
            if partial != path:
                os.replace(partial, path)
        finally:
            if partial != path:
                partial.unlink(missing_ok=True)


def read(name: str, on_bad_line: OnBadLine, format: str | None = None) -> Iterator[Episode]:
    """The episodes of a file or folder of logs, or of `tfds:NAME[:SPLIT]`."""
    if not name.startswith(_TFDS):
        yield from read_episodes(name, on_bad_line, format)
        return
    try:
        for position, episode in Shapes(format).episodes(_records(name, on_bad_line), name, {}):
            if isinstance(episode, str):
                on_bad_line(f"{name}, item {position}: {episode}")
            else:
                yield episode
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Reading {name} raised {describe(error)}") from error


def _records(name: str, on_bad_line: OnBadLine) -> Iterator[tuple[int, Any]]:
    for number, row in enumerate(tfds_rows(name.removeprefix(_TFDS), "train"), 1):
        try:
            record = json.loads(json.dumps(row, default=plain))
            yield number, json.loads(record["episode"]) if isinstance(record.get("episode"), str) else record
        except (ValueError, TypeError, RecursionError) as error:
            on_bad_line(f"{name}, item {number}: {error}")


def _write_tfds(path: epath.Path, episodes: Callable[[], Iterable[Episode]]) -> None:
    import tensorflow_datasets as tfds

    class Info(tfds.core.DatasetInfo):
        def initialize_from_bucket(self) -> None:
            """Some releases would look for this dataset in Google's bucket."""

    with tfds.core.registered.skip_registration():

        class Episodes(tfds.core.GeneratorBasedBuilder):
            name = path.name
            VERSION = tfds.core.Version("1.0.0")

            def _info(self) -> Any:
                text = tfds.features.Text()
                features = {"task_id": text, "success": np.bool_, "reward": np.float64, "episode": text}
                return Info(
                    builder=self,
                    description="Episodes from agent-rl collect. `episode` is the whole record, as JSON.",
                    features=tfds.features.FeaturesDict(features),
                    disable_shuffling=True,
                )

            def _split_generators(self, manager: Any) -> dict[str, Any]:
                return {"train": self._generate_examples()}

            def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
                for number, e in enumerate(episodes()):
                    outcome = {"task_id": e.task.id, "success": e.success, "reward": e.reward}
                    yield number, {**outcome, "episode": json.dumps(e.to_record())}

    (path / "1.0.0").rmtree(missing_ok=True)
    builder = Episodes(data_dir=os.fspath(path.parent), file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
