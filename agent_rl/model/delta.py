"""The gated delta rule (arXiv:2412.06464), a chunk of tokens at a time.

Each token fades the state, S ← exp(g) S, writes u = β (v − Sᵀk) into it, S ← S + k uᵀ, and reads Sᵀq. In a
chunk, the writes and the reads are linear in the state that it starts from, and all else is matrix products.
Everything here is float32, since a state's errors add up over an episode.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float

from agent_rl.model.sharding import BATCH

dot = functools.partial(jnp.matmul, precision="highest")


class Inputs(NamedTuple):
    """What a layer hands to `recur`."""

    mixed: Float[Array, "P N key_heads channels"]
    """Each key head's query, key and values, before the convolution."""
    log_decay: Float[Array, "P N heads"]
    strength: Float[Array, "P N heads"]
    filters: Float[Array, "taps key_heads channels"]
    """The last tap is for the token itself."""


HEADS = P(BATCH, None, "tensor")
SPECS = Inputs(HEADS, HEADS, HEADS, P(None, "tensor"))  # type: ignore


class Chunks(NamedTuple):
    """From a state S, the tokens write `fresh - erase @ S`, and read `queries @ S + scores @ writes`."""

    fresh: Float[Array, "*chunks heads tokens value_dim"]
    erase: Float[Array, "*chunks heads tokens key_dim"]
    queries: Float[Array, "*chunks heads tokens key_dim"]
    scores: Float[Array, "*chunks heads tokens tokens"]
    keys: Float[Array, "*chunks heads tokens key_dim"]
    log_decay: Float[Array, "*chunks heads tokens"]


def split(convolved: Array, heads: int, key_dim: int) -> tuple[Array, Array, Array]:
    """The convolution's result as q, k and v, each `[..., heads, dim]`."""
    q, k, v = jnp.split(jax.nn.silu(convolved), [key_dim, 2 * key_dim], axis=-1)
    q, k = (x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (jnp.repeat(x, heads // x.shape[-2], axis=-2) for x in (q * key_dim**-0.5, k))
    return q, k, v.reshape(*v.shape[:-2], heads, -1)


def solve(
    convolved: Float[Array, "chunks tokens key_heads channels"],
    log_decay: Float[Array, "chunks tokens heads"],
    strength: Float[Array, "chunks tokens heads"],
    sees: Bool[Array, "chunks tokens tokens"],
    key_dim: int,
) -> Chunks:
    """All that does not depend on the states. A token `sees` itself and its ancestors."""
    q, k, v = (x.swapaxes(1, 2) for x in split(convolved, strength.shape[-1], key_dim))
    log_decay, strength = log_decay.mT, strength.mT[..., None]
    # The decays between two tokens are summed afresh. A difference of running sums would lose the small ones.
    path = sees[:, None] * log_decay[..., None, :]
    fades = sees[:, None] * jnp.exp(dot(path, 1.0 - sees[:, None].mT))
    kept = jnp.exp(path.sum(axis=-1, keepdims=True))
    writes = dot(
        _inverse(strength * dot(k, k.mT) * fades), strength * jnp.concatenate([k * kept, v], axis=-1)
    )
    return Chunks(writes[..., key_dim:], writes[..., :key_dim], q * kept, dot(q, k.mT) * fades, k, log_decay)


def _invert(matrix: Array) -> tuple[Array, Array]:
    """Joins the inverses of diagonal blocks, in pairs. LAPACK's batched solver can hang a small CPU."""
    rows, columns = np.indices(matrix.shape[-2:])
    inverse = np.float32(rows == columns) - matrix * ((rows > columns) & (rows ^ columns == 1))
    for level in range(1, (len(rows) - 1).bit_length()):
        corners = matrix * ((rows > columns) & ((rows ^ columns) >> level == 1))
        inverse -= dot(dot(inverse, corners), inverse)
    return inverse, inverse


@jax.custom_vjp
def _inverse(matrix: Array) -> Array:
    """Of the identity plus what lies below the diagonal of `matrix`."""
    return _invert(matrix)[0]


_inverse.defvjp(_invert, lambda inverse, d: (-jnp.tril(dot(dot(inverse.mT, d), inverse.mT), -1),))


def state_after(state: Array, keys: Array, writes: Array, log_decay: Array, seen: Any = True) -> Array:
    """The state `[heads, key_dim, value_dim]` after those tokens of a chunk that were `seen`."""
    path = seen * log_decay
    fades = seen * jnp.exp(dot(path, jnp.tri(path.shape[-1], k=-1)))
    return jnp.exp(path.sum(axis=-1))[:, None, None] * state + dot((keys * fades[..., None]).mT, writes)
