"""Which kernel serves where. Without one, the plain path does."""

import importlib
import importlib.util
from typing import Any

from agent_rl.sampling.kernels.common import Kernel

HEAD_DIMS = (64, 128, 256)
"""Layers with heads of another size take the plain path."""
PAGE_SIZE = 128


def choose(device: Any, dtype: str) -> Kernel | None:
    name = _name(device) if dtype == "bfloat16" else None  # The kernels would round float32 operands.
    # Pallas is slow to import, and CPUs do not need it.
    return importlib.import_module(f"agent_rl.sampling.kernels.{name}").read if name else None


def _name(device: Any) -> str | None:
    if device.device_kind.startswith("TPU"):
        return "tpu"
    if not device.device_kind.startswith("NVIDIA"):
        return None
    generation = int(float(device.compute_capability))
    if generation >= 8 and importlib.util.find_spec("jax.experimental.pallas.triton"):  # Up to jax 0.12.1.
        return "triton"
    return "hopper" if generation == 9 else None
