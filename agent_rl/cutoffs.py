"""Top-k, top-p and min-p: which tokens are too unlikely to be drawn."""

from typing import NamedTuple


class Cutoffs(NamedTuple):
    """They apply after the temperature and in this order, as in transformers. The defaults cut nothing."""

    top_k: int = 0
    """Keeps this many of the likeliest tokens, or all if it is 0."""
    top_p: float = 1.0
    """Keeps the fewest of those that together have this share of their probability."""
    min_p: float = 0.0
    """Keeps the tokens that are at least this share as likely as the likeliest."""


NO_CUTOFFS = Cutoffs()
