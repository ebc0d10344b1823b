"""Exact divergences from a teacher. Both sides' logits exist only for a chunk, in the backward pass too.

The teacher is kept as its last hidden states and its output matrix, which are far smaller than its logits.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from agent_rl.learning.logits import Chunks, Targets, gradients, vocabulary_axis
from agent_rl.model import BATCH

KINDS = ("forward_kl", "reverse_kl", "js")
_NOTHING = -1e30
"""The log-probability of an empty bucket. Unlike −∞, it can be subtracted from itself."""


class Form(NamedTuple):
    kind: str
    top_k: int | None
    """With it, the teacher's likeliest tokens count one by one, and all others as one."""
    cap: float | None
    """Of the teacher's logits."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Teacher:
    """`states` has a row for each action token of a batch, or on the device for each entry of a pack."""

    states: Any
    embedding: Float[Array, "vocab width"]
    form: Form = dataclasses.field(metadata={"static": True})


def _log_total(logits: Array, axis: tuple) -> Array:
    peak = jax.lax.pmax(logits.max(axis=-1, keepdims=True), axis)
    return peak + jnp.log(jax.lax.psum(jnp.exp(logits - peak).sum(axis=-1, keepdims=True), axis))


def _terms(kind: str, p: Array, q: Array) -> tuple[Array, Array]:
    """From the student's and the teacher's log-probabilities: each term, and its derivative by p."""
    if kind == "forward_kl":
        return jnp.exp(q) * (q - p), -jnp.exp(q)
    if kind == "reverse_kl":  # A further exp(p) in the derivative cancels in the softmax.
        return (term := jnp.exp(p) * (p - q)), term
    middle = jnp.logaddexp(p, q) - jnp.log(2)
    own = jnp.exp(p) * (p - middle) / 2
    return own + jnp.exp(q) * (q - middle) / 2, own


def _divergence(student: Array, teacher: Array, form: Form, axis: tuple) -> tuple[Array, Array]:
    """From a chunk's logits: the divergence, and its gradient by the student's."""
    p, q = student - _log_total(student, axis), teacher - _log_total(teacher, axis)
    (terms, slopes), rest = _terms(form.kind, p, q), 0
    if form.top_k and form.top_k < q.shape[1] * jax.lax.axis_size(axis):
        best = jax.lax.all_gather(jax.lax.top_k(q, min(form.top_k, q.shape[1]))[0], axis, axis=1, tiled=True)
        top = q >= jax.lax.top_k(best, form.top_k)[0][:, -1:]
        p_rest, q_rest = (_log_total(jnp.where(top, _NOTHING, x), axis) for x in (p, q))
        rest, slope = _terms(form.kind, p_rest, q_rest)  # type: ignore[assignment]
        terms, slopes = jnp.where(top, terms, 0), jnp.where(top, slopes, slope * jnp.exp(p - p_rest))
    value, slope = (jax.lax.psum(x.sum(axis=-1, keepdims=True), axis) for x in (terms, slopes))
    return (value + rest)[:, 0], slopes - jnp.exp(p) * slope


def _of_chunk(chunks: Chunks, index: Array, teacher: Teacher, axis: tuple) -> tuple[Array, Array, Array]:
    own = chunks.logits(index)[0]
    other = chunks.project(chunks.part(teacher.states[0], index), teacher.embedding, teacher.form.cap)
    return own, *_divergence(own, other, teacher.form, axis)


def _specs(teacher: Teacher, axis: tuple) -> Teacher:
    return Teacher(P(BATCH), P(axis), teacher.form)  # type: ignore[arg-type]


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def divergences(
    hidden: Float[Array, "rows tokens width"],
    embedding: Float[Array, "vocab width"],
    targets: Targets,
    temperature: Array,
    teacher: Teacher,
    dtype: str,
    cap: float | None,
) -> Float[Array, "rows targets"]:
    """Between the student at each target's node and the teacher at that target."""
    axis = vocabulary_axis(embedding)

    def on_device(
        hidden: Array, embedding: Array, targets: Targets, temperature: Array, teacher: Any
    ) -> Array:
        chunks = Chunks(hidden, embedding, targets, temperature, axis, cap)

        def add(index: Array, results: Array) -> Array:
            values = _of_chunk(chunks, index, teacher, axis)[1]
            return jax.lax.dynamic_update_slice_in_dim(results, values, index * chunks.size, axis=0)

        return jax.lax.fori_loop(0, chunks.count, add, jnp.zeros(len(chunks.nodes)))[None]

    specs = (P(BATCH), P(axis), P(BATCH), P(), _specs(teacher, axis))
    mapped = jax.shard_map(on_device, in_specs=specs, out_specs=P(BATCH), check_vma=False)
    return mapped(hidden, embedding.astype(dtype), targets, temperature, teacher)


def _backward(dtype: str, cap: float | None, saved: tuple, weights: Array) -> tuple[Any, ...]:
    *student, teacher = saved
    axis = vocabulary_axis(student[1])

    def of_logits(chunks: Chunks, index: Array, given: tuple) -> tuple[Array, Array]:
        logits, _, slopes = _of_chunk(chunks, index, given[0], axis)
        weight = chunks.part(given[1][0], index)[:, None]
        return logits, jnp.where(weight != 0, slopes * weight, 0)

    specs = (_specs(teacher, axis), P(BATCH))
    return *gradients(student, dtype, cap, of_logits, (teacher, weights), specs), None, None, None


divergences.defvjp(lambda *given: (divergences(*given), given[:5]), _backward)
