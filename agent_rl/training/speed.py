"""Where a step's time goes, and how much of the hardware it uses."""

import collections
import contextlib
import functools
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from agent_rl.model import Architecture, matmul

PARTS = ("sampling", "environments", "teacher", "update")


def flops(arch: Architecture, tokens: int, targets: int) -> int:
    """The matrix products of a forward pass, outside attention, with logits for `targets` of the tokens."""
    per_layer = 2 * (arch.heads + arch.kv_heads) * arch.head_dim + 3 * arch.mlp_width
    return 2 * arch.width * (arch.layers * per_layer * tokens + arch.vocab_size * targets)


@functools.cache
def peak_flops(dtype: str) -> float:
    """The measured rate of a large matrix product, times the devices. CPU devices share their cores."""
    on_cpu = jax.default_backend() == "cpu"
    size = 1024 if on_cpu else 8192
    square, times = jnp.ones((size, size), dtype), []
    multiply = jax.jit(lambda x: matmul(x, x, dtype))
    for _ in range(4):
        start = time.perf_counter()
        multiply(square).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times) * (jax.process_count() if on_cpu else jax.device_count())


class Meter:
    """The seconds and the useful arithmetic of one step."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.flops = 0

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - start

    def count(self, arch: Architecture, tokens: int, targets: int, passes: int = 1) -> None:
        self.flops += passes * flops(arch, tokens, targets)

    def row(self, episode_tokens: int, dtype: str) -> dict[str, float]:
        total = time.perf_counter() - self._start
        values = {part: self.seconds[part] for part in PARTS} | {
            "step": total,
            "tokens_per_second": episode_tokens / total,
            "utilisation": self.flops / total / peak_flops(dtype),
        }
        return {f"time/{name}": round(value, 4) for name, value in values.items()}
