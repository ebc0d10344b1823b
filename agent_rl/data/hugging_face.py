"""Rows of Hugging Face's `datasets`: by name, from a folder, or from an object."""

import os
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from agent_rl.data import parquet, task_files
from agent_rl.errors import UsageError, missing_extra

PREFIX = "hf:"


def is_saved(folder: str) -> bool:
    """Whether `save_to_disk` wrote the folder."""
    names = set(os.listdir(folder)) if os.path.isdir(folder) else set()
    return "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names


def load(spec: str, split: str) -> Any:
    """The split of `NAME[#CONFIG][:SPLIT]`, where the name may be a folder. `split` is the default."""
    name, _, part = spec.partition(":")
    name, _, config = os.path.expanduser(name).partition("#")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # Each load would be reported.
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"The data set {name}", "datasets") from None
    if not is_saved(name):
        return datasets.load_dataset(name, config or None, split=part or split)
    saved = datasets.load_from_disk(name)
    if config or (part and not isinstance(saved, Mapping)):
        raise UsageError(f"{name} has no {config or part!r} to choose. Name only the folder.")
    return split_of(saved, part or split, name)


def split_of(found: Any, split: str, origin: str) -> Any:
    """That split of a `DatasetDict` or another mapping. Anything else is one split already."""
    if isinstance(found, Mapping) and split not in found:
        raise UsageError(
            f"{origin} has no split {split!r}, only {', '.join(map(str, found)):.200}. Name one of them, or "
            "hold out a share of the training tasks with env.held_out."
        )
    return found[split] if isinstance(found, Mapping) else found


def rows(found: Iterable[Any], origin: str) -> Iterable[Any]:
    """Those of a data set read as they would from its Parquet file. Other collections stay as they are."""
    if not hasattr(found, "with_format"):
        return found
    task_files.check_count(len(found) if isinstance(found, Sized) else 0, origin)
    if getattr(found, "format", {}).get("type") not in (
        None,
        "custom",
    ):  # Such as pandas, which gives tables.
        found = found.with_format(None, columns=found.format["columns"])  # type: ignore[attr-defined]
    return map(parquet.as_row, found)
