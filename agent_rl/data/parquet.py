"""Streams the rows of a Parquet file."""

import datetime
import decimal
import math
from collections.abc import Iterator
from typing import Any

from etils import epath

from agent_rl import files

SUFFIX = ".parquet"
_BATCH_ROWS = 64


def read_rows(path: epath.Path) -> Iterator[dict[str, Any]]:
    """Each row as Python values. A ValueError says that the file is damaged."""
    import pyarrow  # Slow to import, and seldom needed.
    import pyarrow.parquet

    try:
        file = path.open("rb")
    except OSError as error:
        raise files.unreadable(path, error) from error
    with file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=files.MIB, pre_buffer=False)
            for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
                yield from batch.to_pylist(maps_as_pydicts="strict")
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            raise ValueError(f"not Parquet, or damaged or cut off ({str(error).strip()!r:.200})") from error


def as_json(value: Any) -> Any:
    """Dates and decimals become text, and NaN a blank."""
    if isinstance(value, dict):
        return {key: as_json(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(as_json, value))
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    return None if isinstance(value, float) and math.isnan(value) else value
