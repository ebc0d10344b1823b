"""Advantages as pure functions of rewards, in NumPy.

`rewards` is [groups, siblings]. NaN marks an episode without an outcome, such as one whose environment
failed: it stays out of its group's baseline and gets 0. A group of equal rewards gets exact zeros, and so
does one whose rewards differ only by float32's rounding.
"""

import collections
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["centered", "group_relative", "leave_one_out", "step_relative"]

_ROUNDING = 2.0**-21
"""Four steps of a float32, or a few more, relative to its size."""


def _counts(rewards: ArrayLike) -> np.ndarray:
    return np.sum(~np.isnan(np.asarray(rewards, np.float64)), axis=-1, keepdims=True)


def centered(rewards: ArrayLike) -> np.ndarray:
    """R − mean of the group. Dr. GRPO (arXiv 2503.20783)."""
    values = np.asarray(rewards, np.float64)
    # Measuring from the group's best makes equal rewards exactly 0, which their rounded mean would not.
    shifted = np.nan_to_num(values - np.fmax.reduce(values, axis=-1, keepdims=True))
    mean = shifted.sum(axis=-1, keepdims=True) / np.maximum(_counts(values), 1)
    size = np.fmax.reduce(np.abs(values), axis=-1, keepdims=True)
    is_flat = -shifted.min(axis=-1, keepdims=True) <= _ROUNDING * size
    return np.where(np.isnan(values) | is_flat, 0.0, shifted - mean)


def group_relative(rewards: ArrayLike) -> np.ndarray:
    """(R − mean) / (std + 1e-6), with the population's std. GRPO (arXiv 2402.03300)."""
    deviations = centered(rewards)
    variance = np.sum(deviations**2, axis=-1, keepdims=True) / np.maximum(_counts(rewards), 1)
    return deviations / (np.sqrt(variance) + 1e-6)


def leave_one_out(rewards: ArrayLike) -> np.ndarray:
    """R − mean of the other siblings, which is G/(G − 1)·(R − mean). RLOO (arXiv 2402.14740)."""
    size = _counts(rewards)
    return centered(rewards) * size / np.maximum(size - 1, 1)


def step_relative(
    rewards: Sequence[Sequence[float]], states: Sequence[Sequence[str | None]], discount: float = 0.95
) -> list[np.ndarray]:
    """G_t − mean of G_t over the group's turns in the same state. GiGPO (arXiv 2505.10978).

    G_t is the discounted return from turn t. `rewards` and `states` are [siblings][turns], for one group.
    A turn gets 0 if its state is None or occurs only once.
    """
    visits: dict[str, list[tuple[int, int, float]]] = collections.defaultdict(list)
    for sibling, (earned, keys) in enumerate(zip(rewards, states, strict=True)):
        future = 0.0
        for turn in reversed(range(len(earned))):
            future = earned[turn] + discount * future
            if (state := keys[turn]) is not None:
                visits[state].append((sibling, turn, future))
    result = [np.zeros(len(earned)) for earned in rewards]
    for steps in visits.values():
        for (sibling, turn, _), value in zip(steps, centered([step[2] for step in steps]), strict=True):
            result[sibling][turn] = value
    return result
