"""What the hosts of a pod tell each other. Every host must make the same calls in the same order."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from agent_rl.errors import UsageError


def connect() -> None:
    """Joins the job's other processes, if it has any."""


def is_first() -> bool:
    """Whether this host writes the run folder and the console."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's JSON value, by host."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    lengths = multihost_utils.process_allgather(np.int32(len(data)))
    padded = np.pad(data, (0, (1 << int(lengths.max()).bit_length()) - len(data)))
    rows = multihost_utils.process_allgather(padded)
    return [json.loads(row[:length].tobytes()) for row, length in zip(rows, lengths, strict=True)]


def on_first(action: Callable[[], Any]) -> None:
    """Runs `action` on the first host while the others wait. Its `UsageError` is raised on all."""
    if jax.process_count() == 1:
        action()
        return
    problem = None
    try:
        if is_first():
            action()
    except UsageError as error:
        problem = str(error)
    if problem := gather(problem)[0]:
        raise UsageError(problem)
