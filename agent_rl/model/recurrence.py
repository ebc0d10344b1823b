"""DeltaNet over the tree of `attention.py`: each branch goes on from the state where it forks.

The row is cut into chunks with no regard to the tree, so nothing is padded. A chunk then holds a few
subtrees, each entering from a token of an earlier chunk. In depth-first order, the tokens of a chunk with
descendants beyond it all belong to its last subtree. So one state for each chunk, the one that this subtree
entered with, is enough to work out every state that is needed later, however often the tree forks.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Int

from agent_rl.model import delta
from agent_rl.model.architecture import Architecture
from agent_rl.model.attention import Tree
from agent_rl.model.delta import dot
from agent_rl.model.kinds import DeltaNet
from agent_rl.model.layer import Recur
from agent_rl.model.sharding import BATCH

CHUNK = 64


class _Walk(NamedTuple):
    """The steps through a row. Each takes the tokens of one chunk that enter from the same token."""

    sees: Bool[Array, "chunks tokens tokens"]
    entries: Int[Array, "chunks tokens"]
    """The nearest ancestor in an earlier chunk, or -1."""
    firsts: Int[Array, " steps"]
    steps: Array

    @classmethod
    def of(cls, tree: Tree) -> "_Walk":
        tokens = len(tree.ends)
        index, ends, parents = (x.reshape(-1, CHUNK) for x in (jnp.arange(tokens), tree.ends, tree.parents))
        sees = (index[:, None] <= index[..., None]) & (index[..., None] < ends[:, None])
        entries = jnp.take_along_axis(parents, sees.argmax(axis=-1), axis=1)
        first = jnp.diff(entries, prepend=-2) != 0
        return cls(sees, entries, jnp.flatnonzero(first, size=tokens), first.sum())

    def step(self, number: Array) -> tuple[Array, Array, Array, Any]:
        """Its chunk, the mask of its tokens, the chunk that it enters from, and its state from that one's."""
        chunk, offset = jnp.divmod(self.firsts[number], CHUNK)
        entry = self.entries[chunk, offset]
        source, token = jnp.divmod(jnp.maximum(entry, 0), CHUNK)

        def enter(state: Array, keys: Array, writes: Array, decay: Array) -> Array:
            return jnp.where(
                entry < 0, 0, delta.state_after(state, keys, writes, decay, self.sees[source, token])
            )

        return chunk, (self.entries[chunk] == entry)[:, None], source, enter


def tree_recurrence(tree: Tree, arch: Architecture) -> Recur:
    """The decoder's `recur` for the tokens of `tree`."""

    def on_device(inputs: delta.Inputs, tree: Tree) -> Array:
        tree, (mixed, log_decay, strength) = jax.tree.map(lambda x: x[0], (tree, inputs[:3]))
        key_dim = next(mixer.key_dim for mixer in arch.caches if isinstance(mixer, DeltaNet))
        convolved, earlier = mixed * inputs.filters[-1], tree.parents
        for tap in inputs.filters[-2::-1]:
            convolved += jnp.where(earlier[:, None, None] < 0, 0, mixed[earlier]) * tap
            earlier = jnp.where(earlier < 0, -1, tree.parents[earlier])
        walk = _Walk.of(tree)
        chunked = (x.reshape(-1, CHUNK, *x.shape[1:]) for x in (convolved, log_decay, strength))
        chunks = delta.solve(*chunked, walk.sees, key_dim)  # type: ignore
        writes, reads = _carry(
            chunks.fresh, chunks.erase, chunks.queries, chunks.keys, chunks.log_decay, walk
        )
        out = (reads + dot(chunks.scores, writes)).swapaxes(1, 2)
        return out.reshape(1, -1, *out.shape[2:])

    def recur(inputs: delta.Inputs, layer: Array, cache: None) -> tuple[Array, None]:
        specs = (delta.SPECS, P(BATCH))
        mapped = jax.shard_map(on_device, in_specs=specs, out_specs=delta.HEADS, check_vma=False)
        return mapped(inputs, tree), cache

    return recur


def _put(array: Array, index: Array, part: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(array, part, index, 0)


# Both loops end a step by taking out what the next one reads. To read an array in the step that then writes
# it, XLA would copy all of it, and the time would grow with the square of the row.
def _forward(fresh: Array, erase: Array, queries: Array, keys: Array, decay: Array, walk: _Walk) -> tuple:
    def step(number: Array, carry: tuple) -> tuple:
        (states, writes, reads, entered, written), (chunk, mask, source, enter) = carry, walk.step(number)
        state = enter(entered, keys[source], written, decay[source])
        states = _put(states, chunk, state)
        writes = _put(writes, chunk, writes[chunk] - mask * dot(erase[chunk], state))
        reads = _put(reads, chunk, reads[chunk] + mask * dot(queries[chunk], state))
        source = walk.step(number + 1)[2]
        return states, writes, reads, states[source], writes[source]

    states = jnp.zeros((*keys.shape[:2], keys.shape[-1], fresh.shape[-1]))
    start = (states, fresh, jnp.zeros_like(fresh), states[0], fresh[0])
    states, writes, reads, *_ = jax.lax.fori_loop(0, walk.steps, step, start)
    return (writes, reads), (erase, queries, (states, keys, writes, decay), walk)


def _backward(saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    """Walks back, so that the branches' gradients add up in the state that they forked from."""
    (erase, queries, before, walk), (d_writes, d_reads) = saved, cotangents

    def step(done: Array, carry: tuple) -> tuple:
        d_erase, d_queries, d_before, d_entered, d_written = carry
        chunk, mask, source, enter = walk.step(walk.steps - 1 - done)
        state, back = jax.vjp(enter, *(x[source] for x in before))
        d_write, d_read = -d_written * mask, d_reads[chunk] * mask
        d_state = dot(erase[chunk].mT, d_write) + dot(queries[chunk].mT, d_read)
        d_state += mask[-1] * d_entered  # Only a chunk's last subtree leaves its state behind.
        d_erase = _put(d_erase, chunk, d_erase[chunk] + dot(d_write, state.mT))
        d_queries = _put(d_queries, chunk, d_queries[chunk] + dot(d_read, state.mT))
        d_before = [
            _put(d, source, d[source] + part) for d, part in zip(d_before, back(d_state), strict=True)
        ]
        chunk = walk.step(walk.steps - 2 - done)[0]
        return d_erase, d_queries, d_before, d_before[0][chunk], d_before[2][chunk]

    d_states, d_keys, _, d_decay = map(jnp.zeros_like, before)
    d_before = [d_states, d_keys, d_writes, d_decay]
    start = (jnp.zeros_like(erase), jnp.zeros_like(queries), d_before, d_states[-1], d_writes[-1])
    d_erase, d_queries, (_, d_keys, d_fresh, d_decay), *_ = jax.lax.fori_loop(0, walk.steps, step, start)
    return d_fresh, d_erase, d_queries, d_keys, d_decay, None


@jax.custom_vjp
def _carry(fresh: Array, erase: Array, queries: Array, keys: Array, decay: Array, walk: _Walk) -> tuple:
    """What each token writes, and what it reads of the state that it entered its chunk with."""
    return _forward(fresh, erase, queries, keys, decay, walk)[0]


_carry.defvjp(_forward, _backward)
