"""Randomness is derived from where it is used, never carried, so a resumed run draws the same numbers."""

import hashlib
import json

import numpy as np


def derive(*parts: int | float | str) -> int:
    """A 64-bit seed for a path such as (seed, "rollout", step, task, sibling)."""
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest())


def generator(*parts: int | float | str) -> np.random.Generator:
    return np.random.default_rng(derive(*parts))
