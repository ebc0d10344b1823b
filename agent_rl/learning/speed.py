"""Where a step's time goes, and how much of the hardware it uses."""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from agent_rl.model import Architecture, matmul
from agent_rl.model.weights import active_weights

PARTS = ("sampling", "environments", "host", "teacher", "update")


def flops(arch: Architecture, tokens: int, targets: int) -> int:
    """The matrix products of a forward pass, outside attention, with logits for `targets` of the tokens."""
    return 2 * (active_weights(arch) * tokens + arch.width * arch.vocab_size * targets)


class _Peak:
    """The best rate seen of a large matrix product, times the devices. CPU devices share their cores."""

    def __init__(self, dtype: str):
        self._on_cpu, self._dtype = jax.default_backend() == "cpu", dtype
        self._multiply = jax.jit(lambda x: matmul(x, x, dtype))
        self._asked, self._best = 0, 0.0

    def flops(self) -> float:
        """It measures at steps 1, 2, 4, 8 and so on, since the machine may have been busy before."""
        self._asked += 1
        if self._asked.bit_count() == 1:
            size = 1024 if self._on_cpu else 8192
            square = jnp.ones((size, size), self._dtype)
            for _ in range(4):
                start = time.perf_counter()
                self._multiply(square).block_until_ready()
                self._best = max(self._best, 2 * size**3 / (time.perf_counter() - start))
        return self._best * (jax.process_count() if self._on_cpu else jax.device_count())


peak = functools.cache(_Peak)


class Meter:
    """The seconds and the useful arithmetic of one step."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._timed: dict[int, tuple[str | None, float]] = {}
        self.flops = self._tokens = self._slots = 0

    @contextlib.contextmanager
    def timing(self, part: str | None) -> Iterator[None]:
        """Counts the block's seconds, less those of the blocks within it, toward `part` or toward nothing."""
        outer = self._switch(part)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, part: str | None) -> str | None:
        now = time.perf_counter()
        before, since = self._timed.get(threading.get_ident(), (None, now))
        self._timed[threading.get_ident()] = part, now
        if before:
            self.seconds[before] += now - since
        return before

    def learning_seconds(self) -> float:
        return self.seconds["teacher"] + self.seconds["update"]

    def count(self, arch: Architecture, tokens: int, targets: int, passes: int = 1, slots: int = 0) -> None:
        """Records `passes` over `tokens`, which took `slots` places in the device's arrays with padding."""
        self.flops += passes * flops(arch, tokens, targets)
        self._tokens += passes * tokens
        self._slots += passes * max(slots, tokens)

    def restart(self) -> None:
        self.__init__()  # type: ignore[misc]

    def row(self, episode_tokens: int, dtype: str) -> dict[str, float]:
        total = time.perf_counter() - self._start
        values = {part: self.seconds[part] for part in PARTS} | {
            "step": total,
            "tokens_per_second": episode_tokens / total,
            "utilisation": self.flops / total / peak(dtype).flops(),
            "useful_tokens": self._tokens / max(self._slots, 1),
        }
        timings = {f"time/{name}": round(value, 4) for name, value in values.items()}
        return {"episode_tokens": episode_tokens, **timings}


meter = Meter()
"""All device work counts here. The loop restarts it at each step."""
