"""The sampler's two device programs. Both take the cache, donated, and hand it back."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from agent_rl.model import Architecture, forward, output_embedding, vocabulary_product
from agent_rl.sampling.cache import Cache, Reader, paged_attention
from agent_rl.sampling.pages import SCRATCH_PAGE

_SPAN = 256


class Chunk(NamedTuple):
    """Given tokens whose keys and values are to be computed."""

    tokens: Int[Array, "replicas tokens"]
    positions: Int[Array, "replicas tokens"]
    slots: Int[Array, "replicas tokens"]
    reader: Reader


class Rows(NamedTuple):
    """Replies in progress."""

    token: Int[Array, "replicas rows"]
    """The latest token, which is not cached yet."""
    position: Int[Array, "replicas rows"]
    budget: Int[Array, "replicas rows"]
    """Tokens that the row may still sample; 0 for padding."""
    temperature: Float[Array, "replicas rows"]
    slots: Int[Array, "replicas rows steps"]
    uniforms: Float[Array, "replicas rows steps 2"]
    shared: Reader
    """The pages that several rows have in common, such as a group's prompt. They are read once for all."""
    own: Reader


@functools.partial(jax.jit, static_argnames=("arch", "dtype"), donate_argnames="cache")
def prefill(variables: Any, cache: Cache, chunk: Chunk, *, arch: Architecture, dtype: str) -> Cache:
    attend = paged_attention(cache, arch.layers, chunk.positions, chunk.slots, [chunk.reader])
    return forward(variables, arch, chunk.tokens, chunk.positions, attend, cache, dtype=dtype)[1]


@functools.partial(jax.jit, static_argnames=("arch", "dtype", "stop_ids"), donate_argnames="cache")
def decode(
    variables: Any,
    cache: Cache,
    rows: Rows,
    enough: Array,
    *,
    arch: Architecture,
    dtype: str,
    stop_ids: tuple,
) -> tuple[Cache, Int[Array, "replicas rows steps"], Float[Array, "replicas rows steps"]]:
    """Samples until the slots run out or no replica has more than `enough` live rows. Unused ids are -1."""
    steps = rows.slots.shape[-1]
    embedding = output_embedding(variables, arch).astype(dtype)

    def going(state: tuple) -> Array:
        step, live = state[:2]
        return (step < steps) & (live.sum(axis=1).max() > enough)

    def advance(state: tuple) -> tuple:
        step, live, token, cache, tokens, logprobs = state
        positions = jnp.where(live, rows.position + step, 0)
        slots = jnp.where(live, rows.slots[..., step], SCRATCH_PAGE)
        attend = paged_attention(cache, arch.layers, positions, slots, [rows.shared, rows.own])
        hidden, cache = forward(variables, arch, token, positions, attend, cache, dtype=dtype)
        logits = vocabulary_product(hidden, embedding)
        token, logprob = choose(logits, rows.temperature, rows.uniforms[:, :, step])
        tokens = tokens.at[..., step].set(jnp.where(live, token, -1))
        live &= (step + 1 < rows.budget) & ~jnp.isin(token, jnp.array(stop_ids, jnp.int32))
        return step + 1, live, token, cache, tokens, logprobs.at[..., step].set(logprob)

    start = (
        0,
        rows.budget > 0,
        rows.token,
        cache,
        jnp.full_like(rows.slots, -1),
        jnp.zeros(rows.slots.shape),
    )
    return jax.lax.while_loop(going, advance, start)[3:]


def choose(
    logits: Float[Array, "*rows vocab"], temperature: Float[Array, "*rows"], uniforms: Float[Array, "*rows 2"]
) -> tuple[Int[Array, "*rows"], Float[Array, "*rows"]]:
    """A token and its log-probability. Temperature 0 is greedy, and reports the probability at 1.

    It inverts the distribution function twice, for a span of the vocabulary and then within the span. That
    is exact, and needs two random numbers where the Gumbel trick needs one for every word.
    """
    vocab = logits.shape[-1]
    logits = logits / jnp.where(temperature > 0, temperature, 1.0)[..., None]
    logits -= logits.max(axis=-1, keepdims=True)
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, -vocab % _SPAN)]
    spans = jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*logits.shape[:-1], -1, _SPAN)
    masses = jnp.exp(spans).sum(axis=-1)
    greedy = temperature == 0
    span = jnp.where(greedy, spans.max(axis=-1).argmax(axis=-1), _invert(masses, uniforms[..., 0]))
    inside = jnp.take_along_axis(spans, span[..., None, None], axis=-2)[..., 0, :]
    offset = jnp.where(greedy, inside.argmax(axis=-1), _invert(jnp.exp(inside), uniforms[..., 1]))
    logit = jnp.take_along_axis(inside, offset[..., None], axis=-1)[..., 0]
    return span * _SPAN + offset, logit - jnp.log(masses.sum(axis=-1))


def _invert(masses: Array, uniform: Array) -> Array:
    """The first index with mass at which the running sum passes `uniform` of the total."""
    running = jnp.where(masses > 0, jnp.cumsum(masses, axis=-1), 0.0)
    total = running.max(axis=-1, keepdims=True)
    return jnp.argmax((running > uniform[..., None] * total) | (running == total), axis=-1)
