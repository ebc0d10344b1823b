"""Loads tasks from a generator, a file, a data set or a function."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import importlib.machinery
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from etils import epath

from agent_rl import plugins
from agent_rl.awaiting import Awaiter
from agent_rl.data import hugging_face, parquet, task_files
from agent_rl.data.task_files import PlacedRow
from agent_rl.episode import Message, Task, plain_message
from agent_rl.errors import UsageError, describe
from agent_rl.versions import check_version

_FIELDS = ("id", "family", "privileged")


def plain(value: Any) -> Any:
    """JSON's fallback for what datasets hold: text as bytes, and NumPy values."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=plain).encode()).hexdigest()


def _is_prefix(value: Any) -> bool:
    """Data sets have columns of that name too, but those hold text."""
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _checked_prefix(place: str, messages: list[Message]) -> list[Message]:
    try:
        prefix = list(map(plain_message, messages))
    except UsageError as error:
        raise UsageError(f"{place}, in the prefix: {error}") from None
    if prefix and (prefix[0]["role"] != "assistant" or prefix[-1]["role"] == "assistant"):
        raise UsageError(f"{place}: a prefix must start with the agent's reply and end with an observation.")
    return prefix


def _sharing_decoder() -> json.JSONDecoder:
    """Keeps one copy of the names and texts that rows repeat, which are most of a large table's memory."""
    once = functools.lru_cache(4096)(lambda text: text)
    return json.JSONDecoder(
        object_pairs_hook=lambda pairs: {once(k): once(v) if type(v) is str else v for k, v in pairs}
    )


def _task(place: str, row: Any, decoder: json.JSONDecoder) -> Task:
    """A row as a task. Its id is empty if the row has none."""
    if not isinstance(row, Task | Mapping):
        raise UsageError(f"{place}: a task must be an object with named fields, not a {type(row).__name__}.")
    try:
        values = decoder.decode(json.dumps(vars(row) if isinstance(row, Task) else row, default=plain))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{place}: a task may hold only text, numbers, lists and dicts: {error}.") from None
    fields, data, prefix = {}, {}, []
    for key, value in values.items():
        name = key.strip().lower()
        if name == "prefix" and _is_prefix(value):
            prefix = _checked_prefix(place, value)
        elif name not in _FIELDS:
            data[key] = value
        elif name in fields:
            raise UsageError(f"{place}: the field {name!r} is there twice. Rename one.")
        else:
            fields[name] = "" if value is None else value if isinstance(value, str) else json.dumps(value)
    if prefix:
        check_version(data.pop("format_version", None), place)
    if list(data) == ["data"] and isinstance(data["data"], dict):  # A `Task`, or one that was saved.
        data = data["data"]
    elif isinstance(row, Task):
        raise UsageError(f"{place}: Task.data must be a dict, not a {type(row.data).__name__}.")
    family, privileged = fields.get("family", "").strip(), fields.get("privileged") or None
    return Task(fields.get("id", "").strip(), data, family, privileged, prefix)


def _key(task: Task) -> str | tuple[str, str]:
    """One task may come with several prefixes."""
    return (task.id, digest(task.prefix)) if task.prefix else task.id


def _collect(rows: Iterable[PlacedRow], origin: str) -> list[Task]:
    tasks: dict[str | tuple[str, str], Task] = {}
    decoder = _sharing_decoder()
    for count, (place, row) in enumerate(rows):
        task_files.check_count(count + 1, origin)
        task = _task(place, row, decoder)
        if not task.id:
            task = dataclasses.replace(task, id=digest([task.data, task.family, task.privileged])[:12])
            if _key(task) in tasks:  # A repeated row weighs its task twice.
                task = dataclasses.replace(task, id=f"{task.id}-{count}")
        if tasks.setdefault(_key(task), task) is not task:
            raise UsageError(f"{place}: the id {task.id!r} is used twice. Give each task its own, or none.")
    if not tasks:
        raise UsageError(f"{origin} has no tasks.")
    return list(tasks.values())


def as_tasks(origin: str, produce: Callable[[], Iterable[Any]]) -> list[Task]:
    """The tasks or dicts that `produce` gives, checked. `origin` names it in messages."""
    try:
        rows = hugging_face.rows(produce(), origin)
        return _collect(((f"{origin}, item {n}", row) for n, row in enumerate(rows, 1)), origin)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{origin} raised {describe(error)}") from error


@contextlib.contextmanager
def borrowed(make_env: Callable[[], Any]) -> Iterator[tuple[Any, Callable[[Any], Any]]]:
    """An environment that plays no episode, and a function that awaits what its methods return."""
    with contextlib.closing(Awaiter()) as awaiter:
        try:
            env = awaiter.wait(make_env())
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"The environment raised {describe(error)}") from error
        try:
            yield env, awaiter.wait
        finally:
            with contextlib.suppress(AttributeError):  # It may close only what `reset` opened.
                awaiter.wait(env.close())


def _from_env(make_env: Callable[[], Any], method: str, argument: str, missing: str) -> list[Task]:
    with borrowed(make_env) as (env, wait):
        if not hasattr(env, method):
            raise UsageError(missing)
        return as_tasks(
            f"The environment's {method}({argument!r})", lambda: wait(getattr(env, method)(argument))
        )


def _has_own_reader(make_env: Callable[[], Any]) -> bool:
    """Whether a user's environment has `read_tasks`. Those of the built-in ones read no data sets."""
    with borrowed(make_env) as (env, _):
        reader = getattr(env, "read_tasks", None)
    return reader is not None and not getattr(reader, "__module__", "").startswith("agent_rl.")


def tfds_rows(spec: str, split: str) -> Iterable[Any]:
    import tensorflow_datasets as tfds  # Slow to import, and seldom needed.

    name, _, part = spec.partition(":")
    version, _, rest = part.partition(":")
    if version[:1].isdigit():
        name, part = f"{name}:{version}", rest
    if re.split("[/:]", name)[0] not in tfds.list_builders(with_community_datasets=False):
        # Older datasets, such as gsm8k, join the catalogue only when their package is imported.
        for package in ("question_answering", "structured", "summarization", "text", "translate"):
            importlib.import_module(f"tensorflow_datasets.{package}")
    # The prepared copies in Google's bucket are TFRecords, which cannot be read without TensorFlow.
    prepare = {"download_config": tfds.download.DownloadConfig(try_download_gcs=False)}
    try:
        source = tfds.data_source(name, split=part or split, download_and_prepare_kwargs=prepare)
    except tfds.core.DatasetNotFoundError:  # Its message lists hundreds of names.
        raise UsageError(
            f"tensorflow-datasets has no dataset {name!r} in its catalogue or in its data folder. Check the "
            "name, or set TFDS_DATA_DIR to where it was prepared with file_format='array_record'."
        ) from None
    task_files.check_count(len(source), f"tfds:{spec}")
    return (source[index] for index in range(len(source)))


def _names_data_set(source: str, is_function: bool) -> bool:
    """`hf:tasks` stays a function where a user has a module of that name."""
    if not source.startswith(hugging_face.PREFIX):
        return False
    module = importlib.machinery.PathFinder.find_spec("hf", [*sys.path, os.getcwd()])
    return not (is_function and module and module.origin)


def load_tasks(source: Any, split: str, make_env: Callable[[], Any]) -> list[Task]:
    """The tasks for `split`.

    `source` is None for the environment's own, `split:NAME` for another of its splits, a file or folder,
    `tfds:name:train[:80%]`, `hf:name:train`, `module:function`, which is called with the split, or the rows.
    """
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(source, str | None):
        origin = f"The {type(source).__name__} of {split} tasks"
        return as_tasks(origin, lambda: hugging_face.split_of(source, split, origin))
    if not source or source.startswith("split:"):
        missing = f"The environment has no tasks(split) method. Add one, or name a file of {split} tasks."
        return _from_env(make_env, "tasks", source.removeprefix("split:") if source else split, missing)
    if source.startswith("tfds:"):
        return as_tasks(source, lambda: tfds_rows(source.removeprefix("tfds:"), split))
    path = epath.Path(source).expanduser()
    module, _, name = source.partition(":")
    is_function = name.isidentifier() and all(part.isidentifier() for part in module.split("."))
    if _names_data_set(source, is_function) or (
        hugging_face.is_saved(str(path)) and not _has_own_reader(make_env)
    ):
        return as_tasks(source, lambda: hugging_face.load(source.removeprefix(hugging_face.PREFIX), split))
    if is_function:
        function = plugins.load(source, "task source")
        return as_tasks(f"{source}({split!r})", lambda: hugging_face.split_of(function(split), split, source))
    if not path.exists():
        raise UsageError(
            f"There is no file {source}. Name a file, split:NAME, tfds:NAME, hf:NAME or module:function."
        )
    is_table = path.suffix.lower() in task_files.SUFFIXES and not path.is_dir()
    if is_table and not (path.suffix.lower() == parquet.SUFFIX and _has_own_reader(make_env)):
        return _collect(task_files.read_rows(path), source)
    missing = f"Cannot read tasks from {source}. Use a file that ends in {', '.join(task_files.SUFFIXES)}."
    missing += f" For a data set's folder, write hf:{source}." * path.is_dir()
    return _from_env(make_env, "read_tasks", str(path), missing)
