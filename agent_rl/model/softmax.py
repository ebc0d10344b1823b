"""Attention's weighted mean, taken over a few keys at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from agent_rl.model.products import product


class RunningSoftmax(NamedTuple):
    """The values seen so far, summed with weights of exp(score - `peak`), and the sum of those weights."""

    weighted: Float[Array, "*queries dim"]
    peak: Float[Array, "*queries 1"]
    total: Float[Array, "*queries 1"]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "RunningSoftmax":
        column = jnp.zeros((*shape[:-1], 1))
        return cls(jnp.zeros(shape), column - 1e30, column)

    def add(self, scores: Float[Array, "... q k"], values: Float[Array, "... k dim"]) -> "RunningSoftmax":
        """With these keys too. A hidden key has a score of -inf."""
        peak = jnp.maximum(self.peak, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        weighted = self.weighted * fade + product("...qk,...kd->...qd", weights, values)
        return RunningSoftmax(weighted, peak, self.total * fade + weights.sum(axis=-1, keepdims=True))

    def result(self) -> Float[Array, "*queries dim"]:
        """A query that saw no key gets zeros."""
        return self.weighted / jnp.maximum(self.total, 1e-30)
