"""Has XLA compile for NVIDIA GPUs that are not there."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from jax._src.cudnn import fused_attention_stablehlo as cudnn_rules  # Its checks ask the real device.
from jax.experimental import topologies

from agent_rl import runtime
from agent_rl.errors import missing_extra
from agent_rl.model import fused
from agent_rl.planning.chips import Chip, Gpu

STAND_IN = "stand_in_for_cudnn"
COMPILER_OPTIONS = {"xla_gpu_mock_custom_calls": True}
"""The compiler then takes a call that it does not know for one that does nothing."""
_CUDNN_VERSION = 91900


def devices(chip: Chip, gpu: Gpu, hosts: int, cards: int) -> list[Any]:
    if not runtime.has_cuda():
        raise missing_extra("Planning for a GPU runs on Linux, and", "plan-gpu")
    features = "feature_extension: ACCELERATED_FEATURES" * (gpu.generation >= 9)
    target = f"""
        platform_name: "CUDA"
        device_description_str: "{chip.kind}"
        dnn_version_info {{ major: 9 minor: 19 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {gpu.generation} {features} }}
            core_count: {gpu.cores} fpus_per_core: {gpu.lanes} clock_rate_ghz: {gpu.gigahertz}
            device_memory_size: {chip.memory} memory_bandwidth: {int(chip.bandwidth)}
            l2_cache_size: {gpu.l2_mib * 2**20} shared_memory_per_core: {gpu.shared_kib * 1024}
            shared_memory_per_block: {48 * 1024} shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 1024}
            registers_per_core_limit: {2**16} registers_per_block_limit: {2**16}
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: {2**16 - 1} block_dim_limit_z: {2**16 - 1}
            name: "{chip.kind}" dnn_version: "9.19.0"
            driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
        }}"""
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x{hosts}x{cards}"
    ).devices


@contextlib.contextmanager
def without_cudnn(gpu: Gpu) -> Iterator[None]:
    """cuDNN builds its kernels only beside a driver. In here, its calls keep their arrays and do nothing."""
    with (
        mock.patch.object(fused, "gpu_generation", lambda: gpu.generation),
        mock.patch.multiple(
            cudnn_rules,
            get_custom_call_name=lambda *_, **__: STAND_IN,
            check_cudnn_version=lambda: _CUDNN_VERSION,
            check_compute_capability=lambda least: gpu.generation >= float(least),
        ),
    ):
        yield
