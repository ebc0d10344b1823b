"""Streams the rows of a Parquet file."""

import collections
import contextlib
import datetime
import decimal
import math
from collections.abc import Iterator
from typing import Any

from etils import epath

from agent_rl import files

SUFFIX = ".parquet"
_BATCH_ROWS = 64


@contextlib.contextmanager
def _opened(path: epath.Path) -> Iterator[Any]:
    import pyarrow  # Slow to import, and seldom needed.
    import pyarrow.parquet

    try:
        file = path.open("rb")
    except OSError as error:
        raise files.unreadable(path, error) from error
    with file:
        try:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=files.MIB, pre_buffer=False)
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            raise ValueError(f"not Parquet, or damaged or cut off ({str(error).strip()!r:.200})") from error


def count_rows(path: epath.Path) -> int:
    with _opened(path) as table:
        return table.metadata.num_rows


def read_rows(path: epath.Path) -> Iterator[dict[str, Any]]:
    """Each row as Python values. A ValueError says why the file cannot be read."""
    with _opened(path) as table:
        twice = [name for name, count in collections.Counter(table.schema_arrow.names).items() if count > 1]
        if not twice:
            for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
                yield from batch.to_pylist(maps_as_pydicts="strict")
    if twice:  # Inside `_opened` this would be reported as damage.
        raise ValueError(f"the column {twice[0]!r} is there twice. Rename one")


def as_row(row: dict[str, Any]) -> dict[str, Any]:
    """As JSON, without the row numbers that pandas writes."""
    return {name: as_json(value) for name, value in row.items() if not name.startswith("__index_level_")}


def as_json(value: Any) -> Any:
    """Dates and decimals become text, and NaN a blank."""
    if isinstance(value, dict):
        return {key: as_json(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(as_json, value))
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    return None if isinstance(value, float) and math.isnan(value) else value
