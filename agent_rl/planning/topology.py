"""The chips of a TPU slice that is not there, and its compiler."""

import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

import jax

from agent_rl.errors import UsageError, missing_extra, unknown

GIB = 2**30


class Chip(NamedTuple):
    capacity: int
    """The bytes of a device that the compiler lets programs use."""
    flops: float
    """The published peak in bfloat16."""


CHIPS = {
    "v5e": Chip(int(15.75 * GIB), 197e12),
    "v5p": Chip(int(95.73 * GIB), 459e12),
    "v6e": Chip(int(31.24 * GIB), 918e12),
}


class Slice(NamedTuple):
    """Devices that programs can be compiled for."""

    chip: Chip
    devices: list[Any]
    host: list[Any]
    """One host's, as a slice of their own. Without the hardware, the compiler refuses a part of a slice."""


def describe(topology: str) -> Slice:
    """The slice with a name such as `v5e:4x4`."""
    match = re.fullmatch(r"(\w+):([1-9]\d?(x[1-9]\d?){1,2})", topology)
    if not match:
        raise UsageError(
            f"{topology!r} is no topology. Write the chip and the grid, as in v5e:4x4 or v6e:1x1."
        )
    if match[1] not in CHIPS:
        raise unknown("chip", match[1], CHIPS)
    if importlib.util.find_spec("libtpu") is None:
        raise missing_extra("Planning runs on Linux, and", "tpu")
    # libtpu would ask the cloud's metadata server for these, and complain of what it is not told.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    jax.config.update("jax_platforms", "cpu")
    from jax.experimental import topologies

    # A flat slice of up to eight chips is one host. Any other has four chips on each.
    sides = [int(side) for side in match[2].split("x")]
    host = sides if len(sides) == 2 and math.prod(sides) <= 8 else [2, 2, 1][: len(sides)]

    def devices(grid: list[int]) -> list[Any]:
        name = f"{match[1]}:{'x'.join(map(str, grid))}"
        return topologies.get_topology_desc(name, "tpu", chips_per_host_bounds=(*host[:2], 1)).devices

    try:
        return Slice(CHIPS[match[1]], devices(sides), devices(host))
    except jax.errors.JaxRuntimeError as error:
        if "lockfile" in str(error) or "already in use" in str(error):
            raise UsageError(
                "Another process on this machine has the TPU library, which serves one at a time. "
                "Wait for that plan or run to end, or plan on another machine."
            ) from None
        reason = str(error).partition("\n")[0].removeprefix("INVALID_ARGUMENT: ")
        cure = "Name a slice that exists, such as v5e:4x4, v5p:2x2x2 or v6e:1x1."
        raise UsageError(f"The TPU compiler refuses {topology} ({reason}). {cure}") from None
