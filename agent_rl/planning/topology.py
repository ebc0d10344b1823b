"""The chips of a TPU slice or a GPU node that is not there, and their compiler."""

import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from agent_rl import runtime
from agent_rl.errors import UsageError, missing_extra, unknown
from agent_rl.planning import gpus
from agent_rl.planning.chips import CHIPS, Chip

_MOST_CARDS = 8


class Slice(NamedTuple):
    """Devices that programs can be compiled for."""

    chip: Chip
    capacity: int
    """The bytes of each that a run may use."""
    devices: list[Any]
    host: list[Any]
    """One host's, as a slice of their own. Without the hardware, the compiler refuses a part of a slice."""


def describe(topology: str) -> Slice:
    """The slice with a name such as `v5e:4x4` or `h100:8`."""
    match = re.fullmatch(r"(\w+):([1-9]\d?(x[1-9]\d?){0,2})", topology)
    if not match:
        raise UsageError(
            f"{topology!r} is no topology. Write the chip and the count or grid, as in h100:8 or v5e:4x4."
        )
    if match[1] not in CHIPS:
        raise unknown("chip", match[1], CHIPS)
    chip, sides = CHIPS[match[1]], [int(side) for side in match[2].split("x")]
    jax.config.update("jax_platforms", "cpu")
    if not chip.gpu:
        return _tpu_slice(match[1], sides)
    if len(sides) > 2 or sides[-1] > _MOST_CARDS:
        raise UsageError(
            f"Write up to {_MOST_CARDS} GPUs of one host as in {match[1]}:8, and more as hosts x cards on "
            f"each, as in {match[1]}:2x8."
        )
    hosts, cards = [1, *sides][-2:]
    capacity = int(runtime.gpu_memory_fraction() * chip.memory)
    return Slice(chip, capacity, *(gpus.devices(chip, chip.gpu, count, cards) for count in (hosts, 1)))


def _tpu_slice(kind: str, sides: list[int]) -> Slice:
    if len(sides) == 1:
        raise UsageError(f"A TPU slice is a grid, as in {kind}:2x2. One chip is {kind}:1x1.")
    if importlib.util.find_spec("libtpu") is None:
        raise missing_extra("Planning runs on Linux, and", "tpu")
    # libtpu would ask the cloud's metadata server for these, and complain of what it is not told.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")

    # A flat slice of up to eight chips is one host. Any other has four chips on each.
    host = sides if len(sides) == 2 and math.prod(sides) <= 8 else [2, 2, 1][: len(sides)]

    def name(grid: list[int]) -> str:
        return f"{kind}:{'x'.join(map(str, grid))}"

    def devices(grid: list[int]) -> list[Any]:
        return topologies.get_topology_desc(name(grid), "tpu", chips_per_host_bounds=(*host[:2], 1)).devices

    try:
        return Slice(CHIPS[kind], CHIPS[kind].memory, devices(sides), devices(host))
    except jax.errors.JaxRuntimeError as error:
        if "lockfile" in str(error) or "already in use" in str(error):
            raise UsageError(
                "Another process on this machine has the TPU library, which serves one at a time. "
                "Wait for that plan or run to end, or plan on another machine."
            ) from None
        reason = str(error).partition("\n")[0].removeprefix("INVALID_ARGUMENT: ")
        cure = "Name a slice that exists, such as v5e:4x4, v5p:2x2x2 or v6e:1x1."
        raise UsageError(f"The TPU compiler refuses {name(sides)} ({reason}). {cure}") from None
