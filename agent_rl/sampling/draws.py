"""Draws a token from its logits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

_SPAN = 256


def choose(
    logits: Float[Array, "*rows vocab"],
    temperature: Float[Array, "*rows"],
    uniforms: Float[Array, "*rows 2"],
    cutoffs: Float[Array, "*rows 3"] | None = None,
) -> tuple[Int[Array, "*rows"], Float[Array, "*rows"]]:
    """A token and its log-probability before any cutoff. Temperature 0 is greedy, and reports that at 1.

    It inverts the distribution function twice, for a span of the vocabulary and then within the span. That
    is exact, and needs two random numbers where the Gumbel trick needs one for every word.
    """
    logits = logits / jnp.where(temperature > 0, temperature, 1.0)[..., None]
    logits -= logits.max(axis=-1, keepdims=True)
    spans = _in_spans(logits)
    masses = jnp.exp(spans).sum(axis=-1)
    total = masses.sum(axis=-1)
    if cutoffs is not None:
        spans = _in_spans(jnp.where(_kept(logits, cutoffs), logits, -jnp.inf))
        masses = jnp.exp(spans).sum(axis=-1)
    greedy = temperature == 0
    span = jnp.where(greedy, spans.max(axis=-1).argmax(axis=-1), _invert(masses, uniforms[..., 0]))
    inside = jnp.take_along_axis(spans, span[..., None, None], axis=-2)[..., 0, :]
    offset = jnp.where(greedy, inside.argmax(axis=-1), _invert(jnp.exp(inside), uniforms[..., 1]))
    logit = jnp.take_along_axis(inside, offset[..., None], axis=-1)[..., 0]
    return span * _SPAN + offset, logit - jnp.log(total)


def _in_spans(logits: Array) -> Array:
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % _SPAN)]
    return jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*logits.shape[:-1], -1, _SPAN)


def _invert(masses: Array, uniform: Array) -> Array:
    """The first index with mass at which the running sum passes `uniform` of the total."""
    running = jnp.where(masses > 0, jnp.cumsum(masses, axis=-1), 0.0)
    total = running.max(axis=-1, keepdims=True)
    return jnp.argmax((running > uniform[..., None] * total) | (running == total), axis=-1)


def _kept(
    logits: Float[Array, "*rows vocab"], cutoffs: Float[Array, "*rows 3"]
) -> Bool[Array, "*rows vocab"]:
    """The tokens that pass each row's `Cutoffs`, given that its largest logit is 0."""
    top_k, top_p, min_p = jnp.split(cutoffs, 3, axis=-1)
    kept = _likeliest(logits, jnp.ones_like(logits), jnp.where(top_k > 0, top_k, jnp.inf))
    masses = jnp.where(kept, jnp.exp(logits), 0.0)
    enough = jnp.where(top_p < 1, top_p * masses.sum(axis=-1, keepdims=True), jnp.inf)
    return kept & _likeliest(logits, masses, enough) & (masses >= min_p)


def _likeliest(logits: Array, weights: Array, enough: Array) -> Array:
    """The fewest of the likeliest tokens whose weights sum to `enough`, and any that tie with the last.

    Positive floats are ordered as their bits are, so 31 sums find the exact threshold without a sort.
    """
    depths = jax.lax.bitcast_convert_type(jnp.abs(logits).astype(jnp.float32), jnp.int32)

    def deepen(bit: Array, threshold: Array) -> Array:
        deeper = threshold | (1 << (30 - bit))
        above = jnp.where(depths < deeper, weights, 0.0).sum(axis=-1, keepdims=True)
        return jnp.where(above < enough, deeper, threshold)

    return depths <= jax.lax.fori_loop(0, 31, deepen, jnp.zeros_like(enough, jnp.int32))
