"""Finds the tensors of a safetensors checkpoint and reads rows of them.

The safetensors library opens local files only, and a pod's models are in an object store.
"""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from agent_rl import files
from agent_rl.errors import UsageError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_WHOLE = {"I64": np.int64, "I32": np.int32, "I16": np.int16, "I8": np.int8, "U8": np.uint8, "BOOL": np.bool_}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_READ_BYTES = 2**25
_BLOCK_ROWS = 256
"""A block is transposed into its shard. That is up to three times as fast while it fits a CPU's cache."""


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where a tensor's bytes are."""

    name: str
    file: epath.Path
    start: int
    stop: int
    dtype: str
    shape: tuple[int, ...]

    def check(self, shape: tuple[int, ...]) -> None:
        """Refuses anything but floats of this shape."""
        if self.dtype not in _DTYPES:
            raise UsageError(
                f"{self.name} in {self.file} has the type {self.dtype}. Use unquantised weights."
            )
        if self.shape != shape:
            raise UsageError(
                f"{self.name} in {self.file} has the shape {self.shape}, but config.json implies {shape}. "
                "Use the config.json that was saved with these weights."
            )
        if self.stop - self.start != math.prod(shape) * np.dtype(_DTYPES[self.dtype]).itemsize:
            raise _damaged(self.file, f"{self.name} has the wrong length")

    def read(self) -> np.ndarray:
        """All of it, as it is stored. It may hold whole numbers."""
        if self.dtype not in _WHOLE:
            self.check(self.shape)
        with self.file.open("rb") as file:
            file.seek(self.start)
            data = file.read(self.stop - self.start)
        return np.frombuffer(data, (_DTYPES | _WHOLE)[self.dtype]).reshape(self.shape)

    def rows(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """Rows `start` to `stop` in blocks of bounded size, each with the index of its first row."""
        row_bytes = (self.stop - self.start) // self.shape[0]
        step = max(1, _READ_BYTES // row_bytes)
        with self.file.open("rb") as file:
            file.seek(self.start + start * row_bytes)
            for first in range(start, stop, step):
                data = file.read(min(step, stop - first) * row_bytes)
                rows = np.frombuffer(data, _DTYPES[self.dtype]).reshape(-1, *self.shape[1:])
                for at in range(0, len(rows), _BLOCK_ROWS):
                    yield first + at, rows[at : at + _BLOCK_ROWS]


def read_json(path: epath.Path) -> dict[str, Any]:
    """A checkpoint's JSON file, in whichever Unicode encoding an editor left it."""
    data = files.read_bytes(path, files.MAX_SETTINGS_BYTES)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path} as JSON ({error}). Mend it or download it again.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{path} does not hold a JSON object. Mend it or download it again.")
    return value


def weight_files(folder: epath.Path) -> list[str]:
    """The names of the files that should hold the weights."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    names = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(f, str) and "/" not in f for f in names.values()):
        raise _damaged(folder / INDEX_FILE, "its weight_map does not name files of the same folder")
    return sorted(set(names.values()))


def find_tensors(folder: epath.Path) -> dict[str, Tensor]:
    """Every tensor of a single or sharded checkpoint. Only the headers are read."""
    tensors: dict[str, Tensor] = {}
    for name in weight_files(folder):
        if (folder / name).exists():
            tensors |= read_header(folder / name)
        elif name == SINGLE_FILE and any(folder.glob("pytorch_model*.bin")):
            raise only_pickles(str(folder))
        else:
            raise UsageError(f"{folder} has no {name}. Download or copy the model's weights again.")
    return tensors


def only_pickles(model: str) -> UsageError:
    """The error for weights in PyTorch's format, which can run code when it is read."""
    return UsageError(
        f"{model} has only .bin weights, which are not read. Convert them to safetensors: "
        "load the model with transformers and call save_pretrained."
    )


def read_header(path: epath.Path) -> dict[str, Tensor]:
    try:
        size = path.stat().length
        with path.open("rb") as file:
            lead = file.read(8)
            length = int.from_bytes(lead, "little")
            text = file.read(length) if length <= min(size - 8, _MAX_HEADER_BYTES) else b""
    except OSError as error:
        raise UsageError(
            f"Cannot read {path} ({error}). Check that it is a file that you may read."
        ) from None
    if lead == b"version ":
        raise UsageError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    try:
        tensors = {}
        for name, entry in json.loads(text).items():
            if name != "__metadata__":
                start, stop = (8 + length + int(offset) for offset in entry["data_offsets"])
                tensors[name] = Tensor(name, path, start, stop, str(entry["dtype"]), tuple(entry["shape"]))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
        raise _damaged(path, "it has no valid safetensors header") from None
    needed = max((tensor.stop for tensor in tensors.values()), default=size)
    if needed != size:
        raise _damaged(path, f"it has {size:,} bytes where its header promises {needed:,}")
    return tensors


def _damaged(path: epath.Path, reason: str) -> UsageError:
    return UsageError(f"{path} is damaged or truncated: {reason}. Delete it and download or copy it again.")
