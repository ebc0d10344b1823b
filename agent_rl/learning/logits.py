"""Log-probabilities of chosen tokens. Logits exist only for a chunk of them, in the backward pass too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from agent_rl.model import BATCH, capped, product

_CHUNKS = {4096: 512, 2048: 256, 0: 128}
"""Targets whose logits exist at once, in rows of at least so many tokens."""


class Targets(NamedTuple):
    """Tokens to score, each with the index of the hidden state that predicts it."""

    nodes: Int[Array, "*rows targets"]
    tokens: Int[Array, "*rows targets"]
    count: Int[Array, "*rows"]  # type: ignore[assignment]
    """How many to compute. It is the same in all rows, since their devices must take the same steps."""


def vocabulary_axis(embedding: Array) -> tuple[str, ...]:
    return () if len(embedding) % jax.sharding.get_abstract_mesh().shape["tensor"] else ("tensor",)


class Chunks:
    """One device's view: a row of hidden states, and its part of the vocabulary."""

    def __init__(
        self,
        hidden: Array,
        embedding: Array,
        targets: Targets,
        temperature: Array,
        axis: tuple,
        cap: float | None,
    ):
        self.cap = cap
        self.hidden, self.embedding, self.temperature = hidden[0], embedding, temperature
        self.size = next(size for tokens, size in _CHUNKS.items() if len(self.hidden) >= tokens)
        self.count = -(-targets.count[0] // self.size)
        first = jax.lax.axis_index(axis) * len(embedding) if axis else 0
        self.nodes, self.columns = targets.nodes[0], targets.tokens[0] - first

    def part(self, values: Array, index: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(values, index * self.size, self.size)

    def logits(self, index: Array) -> tuple[Array, Array]:
        """A chunk's logits, and the column of each token, which is out of range if another device has it."""
        logits = self.project(self.hidden[self.part(self.nodes, index)], self.embedding, self.cap)
        return logits, self.part(self.columns, index)[:, None]

    def project(self, states: Array, embedding: Array, cap: float | None) -> Array:
        logits = product("cw,vw->cv", states / self.temperature, embedding)
        return capped(logits, cap and cap / self.temperature)


def _forward(
    hidden: Array, embedding: Array, targets: Targets, temperature: Array, dtype: str, cap: float | None
) -> tuple[Array, tuple]:
    axis = vocabulary_axis(embedding)

    def on_device(hidden: Array, embedding: Array, targets: Targets, temperature: Array) -> Array:
        chunks = Chunks(hidden, embedding, targets, temperature, axis, cap)

        def score(index: Array, results: Array) -> Array:
            logits, columns = chunks.logits(index)
            peak = jax.lax.pmax(logits.max(axis=-1), axis)
            log_total = jnp.log(jax.lax.psum(jnp.exp(logits - peak[:, None]).sum(axis=-1), axis))
            here = (columns >= 0) & (columns < len(embedding))
            logit = jnp.where(here, jnp.take_along_axis(logits, columns, axis=1, mode="clip"), 0)[:, 0]
            logit = jax.lax.psum(logit, axis)
            both = jnp.stack([logit - peak - log_total, peak + log_total])
            return jax.lax.dynamic_update_slice_in_dim(results, both, index * chunks.size, axis=1)

        return jax.lax.fori_loop(0, chunks.count, score, jnp.zeros((2, len(chunks.nodes))))[None]

    specs = (P(BATCH), P(axis), P(BATCH), P())
    mapped = jax.shard_map(on_device, in_specs=specs, out_specs=P(BATCH), check_vma=False)
    results = mapped(hidden, embedding.astype(dtype), targets, temperature)
    return results[:, 0], (hidden, embedding, targets, temperature, results[:, 1])


def _backward(dtype: str, cap: float | None, saved: tuple, d_logp: Array) -> tuple[Any, ...]:
    def of_logits(chunks: Chunks, index: Array, rows: tuple) -> tuple[Array, Array]:
        logits, columns = chunks.logits(index)
        log_total, weight = (chunks.part(row[0], index)[:, None] for row in rows)
        return logits, ((columns == jnp.arange(logits.shape[1])) - jnp.exp(logits - log_total)) * weight

    return *gradients(saved[:4], dtype, cap, of_logits, (saved[4], d_logp), P(BATCH)), None, None


def gradients(
    inputs: Sequence[Any], dtype: str, cap: float | None, of_logits: Callable, given: Any, given_specs: Any
) -> tuple[Array, Array]:
    """By the hidden states and the embedding. `of_logits` gives a chunk's logits and their gradient."""
    hidden, embedding, targets, temperature = inputs
    axis = vocabulary_axis(embedding)

    def on_device(hidden: Array, embedding: Array, targets: Targets, temperature: Array, rows: Any) -> Any:
        chunks = Chunks(hidden, embedding, targets, temperature, axis, cap)

        def accumulate(index: Array, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
            logits, d_logits = of_logits(chunks, index, rows)
            d_logits /= temperature
            if cap:
                d_logits *= 1 - (logits * temperature / cap) ** 2
            nodes = chunks.part(chunks.nodes, index)
            return (
                gradients[0].at[nodes].add(product("cv,vw->cw", d_logits, embedding)),
                gradients[1] + product("cv,cw->vw", d_logits, chunks.hidden[nodes].astype(dtype)),
            )

        start = (jnp.zeros(chunks.hidden.shape), jnp.zeros(embedding.shape))
        d_hidden, d_embedding = jax.lax.fori_loop(0, chunks.count, accumulate, start)
        if jax.lax.axis_size("fsdp") > 1:  # On one device it would only be a copy.
            d_embedding = jax.lax.psum_scatter(d_embedding, "fsdp", scatter_dimension=1, tiled=True)
        return jax.lax.psum(d_hidden, axis)[None], jax.lax.psum(d_embedding, "data")

    specs = (P(BATCH), P(axis), P(BATCH), P(), given_specs)
    mapped = jax.shard_map(on_device, in_specs=specs, out_specs=(P(BATCH), P(axis, "fsdp")), check_vma=False)
    d_hidden, d_embedding = mapped(hidden, embedding.astype(dtype), targets, temperature, given)
    return d_hidden, d_embedding.astype(embedding.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def target_logprobs(
    hidden: Float[Array, "rows tokens width"],
    embedding: Float[Array, "vocab width"],
    targets: Targets,
    temperature: Array,
    dtype: str,
    cap: float | None = None,
) -> Float[Array, "rows targets"]:
    """The log-softmax of `capped(hidden · embedding, cap) / temperature` at each target."""
    return _forward(hidden, embedding, targets, temperature, dtype, cap)[0]


target_logprobs.defvjp(_forward, _backward)
