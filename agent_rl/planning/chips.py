"""The published figures of each accelerator."""

from typing import NamedTuple

GIB = 2**30


class Gpu(NamedTuple):
    """What XLA's GPU compiler asks about a card."""

    generation: int
    cores: int
    lanes: int
    """Float32 units in each core."""
    shared_kib: int
    l2_mib: int
    gigahertz: float


class Chip(NamedTuple):
    memory: int
    """All of a GPU's bytes, or those of a TPU that its compiler lets programs use."""
    flops: float
    """The peak in bfloat16."""
    bandwidth: float
    """Of its memory, in bytes a second."""
    kind: str
    """JAX's name for the device."""
    gpu: Gpu | None = None


_HOPPER, _AMPERE = Gpu(9, 132, 128, 228, 50, 1.98), Gpu(8, 108, 64, 164, 40, 1.41)
CHIPS = {
    "v5e": Chip(int(15.75 * GIB), 197e12, 819e9, "TPU v5 lite"),
    "v5p": Chip(int(95.73 * GIB), 459e12, 2765e9, "TPU v5"),
    "v6e": Chip(int(31.24 * GIB), 918e12, 1640e9, "TPU v6 lite"),
    "a100_40gb": Chip(int(39.3 * GIB), 312e12, 1555e9, "NVIDIA A100-SXM4-40GB", _AMPERE),
    "a100": Chip(int(79.1 * GIB), 312e12, 2039e9, "NVIDIA A100-SXM4-80GB", _AMPERE),
    "h100": Chip(int(79.1 * GIB), 989e12, 3352e9, "NVIDIA H100 80GB HBM3", _HOPPER),
    "h200": Chip(int(139.7 * GIB), 989e12, 4800e9, "NVIDIA H200", _HOPPER),
}
