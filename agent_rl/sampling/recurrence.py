"""DeltaNet on the sampler's states. Tokens read the state in one slot, and leave theirs in any."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from agent_rl.model import BATCH, Architecture, delta
from agent_rl.model.delta import dot
from agent_rl.model.kinds import DeltaNet
from agent_rl.model.layer import Recur
from agent_rl.sampling.cache import CACHE, STATES, Cache
from agent_rl.sampling.tables import Blocks


def prefill_recurrence(arch: Architecture, blocks: Any, moves: Int[Array, "replicas blocks 3"]) -> Recur:
    """`moves` has each block's source, its target and its number of tokens. The blocks run in order."""
    return _recur(_prefill, arch, moves, blocks)


def decode_recurrence(arch: Architecture, moves: Int[Array, "replicas rows 2"]) -> Recur:
    return _recur(_decode, arch, moves)


def _recur(run: Callable, arch: Architecture, *layout: Any) -> Recur:
    def on_device(stored: tuple, inputs: delta.Inputs, layout: tuple, layer: Array) -> tuple[Array, tuple]:
        layers = next(count for mixer, count in arch.caches.items() if isinstance(mixer, DeltaNet))
        own, (moves, *rest) = jax.tree.map(lambda x: x[0], (inputs[:3], layout))
        moves = moves.at[:, :2].add(layer * (len(stored[0]) // layers))
        out, *stored = run(*stored, delta.Inputs(*own, inputs.filters), moves, *rest)  # type: ignore
        return out[None], tuple(stored)

    def recur(inputs: delta.Inputs, layer: Array, cache: Cache) -> tuple[Array, Cache]:
        specs = (CACHE, delta.SPECS, P(BATCH), P())
        mapped = jax.shard_map(on_device, in_specs=specs, out_specs=(delta.HEADS, CACHE), check_vma=False)
        out, stored = mapped(cache[STATES], inputs, layout, layer)
        return out, cache | {STATES: stored}

    return recur


def _prefill(states: Array, tails: Array, inputs: delta.Inputs, moves: Array, blocks: Blocks) -> tuple:
    (sources, targets, counts), size, reach = moves.T, blocks.tokens.shape[1], tails.shape[1]
    mixed, used = inputs.mixed[blocks.tokens], jnp.sum(counts > 0)

    def extend(block: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        tails, extended = carry
        extended = extended.at[block, :reach].set(tails[sources[block]])
        tail = jax.lax.dynamic_slice_in_dim(extended[block], counts[block], reach)
        return tails.at[targets[block]].set(tail), extended

    start = (tails, jnp.pad(mixed, ((0, 0), (reach, 0), (0, 0), (0, 0))))
    tails, extended = jax.lax.fori_loop(0, used, extend, start)
    convolved: Any = sum(extended[:, at : at + size] * tap for at, tap in enumerate(inputs.filters))
    real = (jnp.arange(size) < counts[:, None])[..., None]  # Padding neither fades the state nor writes.
    log_decay, strength = (x[blocks.tokens] * real for x in (inputs.log_decay, inputs.strength))
    chunks = delta.solve(convolved, log_decay, strength, jnp.tri(size, dtype=bool)[None], states.shape[2])

    def carry(block: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (states, out), own = carry, jax.tree.map(lambda x: x[block], chunks)
        state = states[sources[block]]
        writes = own.fresh - dot(own.erase, state)
        after = delta.state_after(state, own.keys, writes, own.log_decay)
        return states.at[targets[block]].set(after), out.at[block].set(
            dot(own.queries, state) + dot(own.scores, writes)
        )

    states, out = jax.lax.fori_loop(0, used, carry, (states, jnp.zeros_like(chunks.fresh)))
    return out.swapaxes(1, 2).reshape(-1, out.shape[1], out.shape[3])[blocks.places], states, tails


def _decode(states: Array, tails: Array, inputs: delta.Inputs, moves: Array) -> tuple:
    sources, targets = moves.T
    window = jnp.concatenate([tails[sources], inputs.mixed[:, None]], axis=1)
    q, k, v = delta.split(jnp.sum(window * inputs.filters, axis=1), *states.shape[1:3])
    state = states[sources] * jnp.exp(inputs.log_decay)[..., None, None]
    write = inputs.strength[..., None] * (v - jnp.sum(k[..., None] * state, axis=-2))
    state += k[..., None] * write[..., None, :]
    out = jnp.sum(q[..., None] * state, axis=-2)
    return out, states.at[targets].set(state), tails.at[targets].set(window[:, 1:])
