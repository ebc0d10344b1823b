"""The chips of a TPU slice or a GPU node that is not there, and their compiler."""

import contextlib
import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

import jax

from agent_rl.errors import UsageError, missing_extra, unknown

GIB = 2**30
_MOST_GPUS = 256


class Chip(NamedTuple):
    capacity: int
    """The bytes of a device that the compiler lets programs use."""
    flops: float
    """The published peak in bfloat16."""
    estimated: bool = False
    """Its compiler needs the hardware, so the CPU's stands in for it."""


CHIPS = {
    "v5e": Chip(int(15.75 * GIB), 197e12),
    "v5p": Chip(int(95.73 * GIB), 459e12),
    "v6e": Chip(int(31.24 * GIB), 918e12),
    "h100": Chip(int(0.75 * 79 * GIB), 989e12, estimated=True),  # JAX takes three quarters of a GPU.
}


class Slice(NamedTuple):
    """Devices that programs can be compiled for."""

    chip: Chip
    devices: list[Any]
    host: list[Any]
    """One host's, as a slice of their own. Without the hardware, the compiler refuses a part of a slice."""


def _stand_in(chip: Chip, sides: list[int]) -> Slice:
    count = math.prod(sides)
    if len(sides) != 2 or count > _MOST_GPUS:
        raise UsageError(f"Write GPUs as hosts x cards on each, as in h100:1x8, with {_MOST_GPUS} at most.")
    jax.config.update("jax_platforms", "cpu")
    with contextlib.suppress(RuntimeError):  # JAX has started, and may have enough devices.
        jax.config.update("jax_num_cpu_devices", count)
    if len(devices := jax.devices()[:count]) < count:
        raise UsageError(f"JAX has started with {len(devices)} device(s). Plan in a process of its own.")
    return Slice(chip, devices, devices[: sides[1]])


def describe(topology: str) -> Slice:
    """The slice with a name such as `v5e:4x4`."""
    match = re.fullmatch(r"(\w+):([1-9]\d?(x[1-9]\d?){1,2})", topology)
    if not match:
        raise UsageError(
            f"{topology!r} is no topology. Write the chip and the grid, as in v5e:4x4 or v6e:1x1."
        )
    if match[1] not in CHIPS:
        raise unknown("chip", match[1], CHIPS)
    sides = [int(side) for side in match[2].split("x")]
    if CHIPS[match[1]].estimated:
        return _stand_in(CHIPS[match[1]], sides)
    if importlib.util.find_spec("libtpu") is None:
        raise missing_extra("Planning runs on Linux, and", "tpu")
    # libtpu would ask the cloud's metadata server for these, and complain of what it is not told.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    jax.config.update("jax_platforms", "cpu")
    from jax.experimental import topologies

    # A flat slice of up to eight chips is one host. Any other has four chips on each.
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
