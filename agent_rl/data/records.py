"""Streams the records of a file of JSON or Parquet."""

from collections.abc import Iterator
from typing import Any

from etils import epath

from agent_rl.data import json_stream, parquet
from agent_rl.data.json_stream import OnBadLine
from agent_rl.errors import UsageError


def read(path: epath.Path, on_bad_line: OnBadLine) -> Iterator[tuple[int, Any]]:
    """Each record with its line. In Parquet, that is the number of its row."""
    if path.suffix.lower() != parquet.SUFFIX:
        yield from json_stream.read_records(path, on_bad_line)
        return
    number = 0
    try:
        for number, row in enumerate(parquet.read_rows(path), start=1):
            yield number, row
    except UsageError:
        raise
    except ValueError as error:
        on_bad_line(f"{path}:{number + 1}: {error}")
