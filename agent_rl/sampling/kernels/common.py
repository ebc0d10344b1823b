"""What a kernel is given, and the arithmetic that the accelerators' kernels share."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from agent_rl.model import RunningSoftmax
from agent_rl.sampling.tables import NOWHERE, Places

LOWEST = -1e30
"""The peak of a softmax that has seen no key."""
_GPU_PROGRAMS, _MOST_SPLITS = 1024, 8


class Reading(NamedTuple):
    """One layer's attention on one device. A row is one of the query heads of a token."""

    q: Float[Array, "blocks kv_heads rows dim"]
    keys: Float[Array, "pages*kv_heads size dim"]
    values: Float[Array, "pages*kv_heads size dim"]
    """Both are in the form that `storage_dtype` names."""
    places: Places
    """With a position for each row, and `begin` for this layer's window."""
    first: Int[Array, ""]
    """The layer's first page."""
    window: Int[Array, ""]
    tokens: int
    """In each block."""

    def padded(self, multiple: int) -> tuple[Array, Array]:
        """The queries and their positions, in a multiple of so many rows."""
        more = (0, -self.q.shape[2] % multiple)
        positions = jnp.pad(self.places.queries, ((0, 0), more), constant_values=NOWHERE)
        return jnp.pad(self.q, ((0, 0), (0, 0), more, (0, 0))), positions


Kernel = Callable[[Reading, RunningSoftmax], RunningSoftmax]
"""Adds the keys of each block's pages to the softmax of its rows."""


def splits(programs: int) -> int:
    """Among how many programs a GPU shares out a block's pages, to keep all its cores at work."""
    return min(_MOST_SPLITS, -(-_GPU_PROGRAMS // programs))


def share(begin: Array, end: Array, split: Array, count: int) -> tuple[Array, Array]:
    """One of `count` even parts of a range."""
    low, high = (begin + jax.lax.div((end - begin) * part, count) for part in (split, split + 1))
    return low, high


def visible(queries: Array, offsets: Array, start: Array, count: Array, window: Array) -> Bool[Array, "q k"]:
    """Whether queries at these positions see the slots at these offsets of a page."""
    distance = queries - (start + offsets)
    return (offsets < count) & (distance >= 0) & (distance < window)


def folded(softmax: RunningSoftmax, q: Array, k: Array, v: Array, seen: Array) -> RunningSoftmax:
    """`RunningSoftmax.add` in operations that Pallas lowers: it has no higher precision for bfloat16."""
    scores = jax.lax.dot_general(q, k, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
    scores = jnp.where(seen, scores, -jnp.inf)
    peak = jnp.maximum(softmax.peak, scores.max(axis=1, keepdims=True))
    weights, fade = jnp.exp(scores - peak), jnp.exp(softmax.peak - peak)
    weighted = softmax.weighted * fade + jnp.dot(
        weights.astype(v.dtype), v, preferred_element_type=jnp.float32
    )
    return RunningSoftmax(weighted, peak, softmax.total * fade + weights.sum(axis=1, keepdims=True))


def merged(softmax: RunningSoftmax, parts: RunningSoftmax) -> RunningSoftmax:
    """`softmax` with the keys of `parts` too, which are stacked and may have rows of padding."""
    parts = jax.tree.map(lambda x: x[..., : softmax.peak.shape[-2], :], parts)
    peak = jnp.maximum(softmax.peak, parts.peak.max(axis=0))
    fade, fades = jnp.exp(softmax.peak - peak), jnp.exp(parts.peak - peak)
    weighted = softmax.weighted * fade + (parts.weighted * fades).sum(axis=0)
    return RunningSoftmax(weighted, peak, softmax.total * fade + (parts.total * fades).sum(axis=0))
