"""The sampler's two device programs. Both take the cache, donated, and hand it back."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from agent_rl.model import Architecture, capped, few_rows_product, forward, model_jit, output_embedding
from agent_rl.sampling.cache import Cache, paged_attention
from agent_rl.sampling.draws import choose
from agent_rl.sampling.kernels.common import Kernel
from agent_rl.sampling.pages import SCRATCH_PAGE
from agent_rl.sampling.recurrence import decode_recurrence, prefill_recurrence
from agent_rl.sampling.states import SCRATCH_STATE
from agent_rl.sampling.tables import NOWHERE, Reader

Routes = Any
"""The experts `[replicas, *tokens, layers, active]` that each token went to, or None for a dense model."""


class Chunk(NamedTuple):
    """Given tokens whose keys and values are to be computed."""

    tokens: Int[Array, "replicas tokens"]
    positions: Int[Array, "replicas tokens"]
    slots: Int[Array, "replicas tokens"]
    reader: Reader
    states: Int[Array, "replicas blocks 3"]
    """The slots of each block's state before and after it, and its number of tokens."""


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
    states: Int[Array, "replicas rows 2"]
    """The slots of the state before the latest token, and of the row's own."""
    cutoffs: Float[Array, "replicas rows 3"] | None = None
    """None unless some row has any, so that the usual program does not pay for them."""


@functools.partial(model_jit, static_argnames=("arch", "dtype", "kernel"), donate_argnames="cache")
def prefill(
    variables: Any,
    cache: Cache,
    chunk: Chunk,
    *,
    arch: Architecture,
    dtype: str,
    kernel: Kernel | None = None,
) -> tuple[Cache, Routes]:
    attend = paged_attention(cache, arch, chunk.positions, chunk.slots, [chunk.reader], kernel)
    recur = prefill_recurrence(arch, chunk.reader.blocks, chunk.states)
    return _forward(variables, arch, chunk.tokens, chunk.positions, attend, cache, dtype=dtype, recur=recur)[
        1:
    ]


@functools.partial(
    model_jit, static_argnames=("arch", "dtype", "stop_ids", "kernel"), donate_argnames="cache"
)
def decode(
    variables: Any,
    cache: Cache,
    rows: Rows,
    enough: Array,
    *,
    arch: Architecture,
    dtype: str,
    stop_ids: tuple,
    kernel: Kernel | None = None,
) -> tuple[Cache, Int[Array, "replicas rows steps"], Float[Array, "replicas rows steps"], Routes]:
    """Samples until the slots run out or no replica has more than `enough` live rows. Unused ids are -1."""
    steps = rows.slots.shape[-1]
    embedding = output_embedding(variables, arch).astype(dtype)

    def going(state: tuple) -> Array:
        step, live = state[:2]
        return (step < steps) & (live.sum(axis=1).max() > enough)

    def advance(state: tuple) -> tuple:
        step, live, token, cache, tokens, logprobs, routes = state
        positions = jnp.where(live, rows.position + step, NOWHERE)
        slots = jnp.where(live, rows.slots[..., step], SCRATCH_PAGE)
        attend = paged_attention(cache, arch, positions, slots, [rows.shared, rows.own], kernel)
        moves = jnp.where(step > 0, rows.states[..., 1:], rows.states)
        recur = decode_recurrence(arch, jnp.where(live[..., None], moves, SCRATCH_STATE))
        hidden, cache, chosen = _forward(
            variables, arch, token, positions, attend, cache, dtype=dtype, recur=recur
        )
        routes = None if routes is None else routes.at[:, :, step].set(chosen)
        logits = capped(few_rows_product(hidden, embedding), arch.logit_cap)
        token, logprob = choose(logits, rows.temperature, rows.uniforms[:, :, step], rows.cutoffs)
        tokens = tokens.at[..., step].set(jnp.where(live, token, -1))
        live &= (step + 1 < rows.budget) & ~jnp.isin(token, jnp.array(stop_ids, jnp.int32))
        return step + 1, live, token, cache, tokens, logprobs.at[..., step].set(logprob), routes

    start = (
        0,
        rows.budget > 0,
        rows.token,
        cache,
        jnp.full_like(rows.slots, -1),
        jnp.zeros(rows.slots.shape),
        _no_routes(arch, rows.slots.shape),
    )
    return jax.lax.while_loop(going, advance, start)[3:]


def _no_routes(arch: Architecture, shape: tuple[int, ...]) -> Routes:
    return arch.experts and jnp.zeros((*shape, arch.routed_layers, arch.experts.active), jnp.int16)


def _forward(
    variables: Any, arch: Architecture, tokens: Array, positions: Array, attend: Any, cache: Any, **more: Any
) -> tuple[Array, Cache, Routes]:
    def record(chosen: Array, layer: Array, cache: Any) -> tuple[Array, Any]:
        return chosen, cache | {"routes": cache["routes"].at[:, :, layer].set(chosen.astype(jnp.int16))}

    cache = cache | {"routes": _no_routes(arch, tokens.shape)}
    hidden, cache = forward(variables, arch, tokens, positions, attend, cache, route=record, **more)
    return hidden, cache, cache.pop("routes")
