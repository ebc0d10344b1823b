"""Rotary position embeddings and the ways in which models stretch them to long contexts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from agent_rl.errors import UsageError, unknown

KINDS = ("default", "linear", "llama3", "yarn", "proportional")


@dataclasses.dataclass(frozen=True)
class Rope:
    """Pair `i` of a head turns by `position * base ** (-2i / head_dim) / slowdown[i]`."""

    base: float = 10_000.0
    slowdown: tuple[float, ...] | float = 1.0
    amplitude: float = 1.0
    share: float = 1.0
    """Only this first part of a head turns, as if it were the whole."""

    @classmethod
    def from_config(
        cls, settings: Mapping[str, Any], head_dim: int, context: int, partial: bool = False
    ) -> "Rope":
        """Reads one set of `rope_parameters`, with `rope_theta` filled in. Some turn `partial` heads."""
        kind = settings.get("rope_type", settings.get("type", "default"))
        if kind not in KINDS:
            raise unknown("rope type", str(kind), KINDS)
        share = settings.get("partial_rotary_factor", 1)
        if share != 1 and kind != "proportional":
            turned = int(head_dim * share)
            if not (partial and 0 < turned <= head_dim and turned % 2 == 0):
                raise UsageError(
                    f"A partial_rotary_factor of {share} is not supported for this model. "
                    "Restore the original config.json."
                )
            whole = cls.from_config({**settings, "partial_rotary_factor": 1}, turned, context)
            return dataclasses.replace(whole, share=share)
        base = float(settings["rope_theta"])
        if not 1 < base < math.inf:
            raise UsageError(f"rope_theta is {base}. Set it to a finite number above 1.")
        if kind == "default":
            return cls(base)
        if kind == "proportional":  # The slow pairs stand still.
            factor, turning = float(settings.get("factor", 1)), int(share * head_dim // 2)
            if not (factor > 0 and 0 < share <= 1):
                raise UsageError(
                    "Give proportional rope a positive factor, and a partial_rotary_factor up to 1."
                )
            return cls(base, (factor,) * turning + (math.inf,) * (head_dim // 2 - turning))
        trained = settings.get("original_max_position_embeddings", context)
        factor = float(settings["factor"] or context / trained)
        if not factor > 0:
            raise UsageError(f"The rope scaling's factor is {factor}. Set it to a positive number.")
        if kind == "linear":
            return cls(base, factor)

        # Both other kinds keep the fast pairs, slow the slow ones by `factor`, and blend those between.
        pairs = np.arange(head_dim // 2)
        if kind == "llama3":
            turns = trained / (2 * math.pi * base ** (2 * pairs / head_dim))
            slowed = np.interp(turns, [settings["low_freq_factor"], settings["high_freq_factor"]], [1, 0])
            amplitude = 1.0
        else:
            slowed = np.interp(pairs, _yarn_blend(settings, base, head_dim, trained), [0, 1])
            amplitude = _yarn_amplitude(settings, factor)
        return cls(base, tuple((1 / (1 - slowed + slowed / factor)).tolist()), amplitude)

    def table(self, positions: Int[Array, "P N"], head_dim: int) -> Float[Array, "2 P N 1 pairs"]:
        """The cosines and sines for `rotate`."""
        # Models were trained with frequencies rounded to float32 at these points, and a position of
        # 100,000 magnifies the last bit to a hundredth of a radian.
        head_dim = int(head_dim * self.share)
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        periods = (self.base ** exponents.astype(np.float64)).astype(np.float32)
        frequencies = 1 / periods / np.asarray(self.slowdown, np.float32)
        angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies
        return self.amplitude * jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def rotate(x: Float[Array, "P N H D"], table: Float[Array, "2 P N 1 pairs"]) -> Float[Array, "P N H D"]:
    """Turns each pair `(x[i], x[i + pairs])` by its angle."""
    (cos, sin), pairs = table, table.shape[-1]
    first, second, still = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, still], axis=-1)


def _yarn_blend(settings: Mapping[str, Any], base: float, head_dim: int, trained: int) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times within the trained context (arXiv:2309.00071)."""
    first, last = (
        head_dim / 2 * math.log(trained / (2 * math.pi * turns), base)
        for turns in (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
    )
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return first, max(last, first + 1e-3)


def _yarn_amplitude(settings: Mapping[str, Any], factor: float) -> float:
    if settings.get("attention_factor") is not None:
        return float(settings["attention_factor"])
    growth = 0.1 * math.log(max(factor, 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"])
    return 1 + growth
