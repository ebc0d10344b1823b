"""Lends the global random generators to one episode at a time, for games that seed and draw from them."""

import random
import threading
from typing import Any

import numpy as np

GLOBALS = threading.Lock()
"""Guards the global random generators and the root logger."""


class OwnGenerators:
    """Within `with`, Python's and NumPy's global generators go on from where the last block left them."""

    def __init__(self, seed: int) -> None:
        self._states: tuple[Any, Any] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
        )

    def __enter__(self) -> None:
        GLOBALS.acquire()
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()
        GLOBALS.release()

    def _swap(self) -> None:
        (python, numpy), self._states = self._states, (random.getstate(), np.random.get_state())
        random.setstate(python)
        np.random.set_state(numpy)
