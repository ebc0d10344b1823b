"""The decoder with the plainest attention there is, for faster paths to be compared with."""

import functools

import jax
import jax.numpy as jnp

from agent_rl.model import forward, output_embedding


def dense_attend(q, k, v, layer, window, cache):
    """Causal attention within each row, whose tokens are consecutive."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
    scores = jnp.einsum("pqhd,pkhd->phqk", q, k, precision="highest", preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where((distance >= 0) & (distance < window), scores, -jnp.inf))
    return jnp.einsum("phqk,pkhd->pqhd", weights, v, precision="highest").astype(q.dtype), cache


def plain_logprobs(variables, arch, ids, positions=None, *, dtype="float32", remat="none"):
    """The log-probability of each of `ids[..., 1:]`, for one sequence or a batch. It is differentiable."""
    ids = jnp.asarray(ids)
    positions = jnp.arange(ids.shape[-1]) if positions is None else jnp.asarray(positions)
    return _logprobs(variables, arch, ids, positions, dtype, remat)


@functools.partial(jax.jit, static_argnums=(1, 4, 5))
def _logprobs(variables, arch, ids, positions, dtype, remat):
    rows = jnp.atleast_2d(ids)
    positions = jnp.broadcast_to(positions, rows.shape)
    hidden, _ = forward(variables, arch, rows, positions, dense_attend, dtype=dtype, remat=remat)
    logits = jnp.matmul(hidden[:, :-1], output_embedding(variables, arch).T, precision="highest")
    return jnp.take_along_axis(jax.nn.log_softmax(logits), rows[:, 1:, None], -1).reshape(*ids.shape[:-1], -1)
