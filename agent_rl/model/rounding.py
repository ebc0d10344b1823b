"""How float32 matrices become bfloat16 ones without losing small changes.

A bfloat16 number stands for a cell of 65,536 float32 numbers, and a published weight lies in the middle of
its cell. An update at a usual rate is far smaller than a cell, so rounding would undo it for every weight at
once. A weight at a uniformly random place in its cell rounds to the same number, but an update of a tenth of
a cell then carries a tenth of the weights into the next one. The rounded model follows without bias.

Norm weights and biases are few, so they stay in float32 everywhere.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from agent_rl.model.weights import MATRICES, Variables

_HALF_CELL = 2**15


def is_matrix(path: tuple) -> bool:
    """Whether the weight at this path of a tree is held in the compute type."""
    return path[-1].key in MATRICES


def nearest(x: Array, dtype: DTypeLike) -> Array:
    """The nearest values of `dtype`, in float32. The gradient passes through unchanged."""
    x, kind = x.astype(jnp.float32), jnp.finfo(dtype)
    if kind.bits == 32:
        return x
    # XLA may drop a pair of casts, but not this operation.
    fixed = jax.lax.stop_gradient(x)
    return jax.lax.reduce_precision(fixed, kind.nexp, kind.nmant) + (x - fixed)


def policy(params: Variables, dtype: str) -> Variables:
    """The float32 values that products in `dtype` use when they are given `params`."""
    return _map_matrices(functools.partial(nearest, dtype=dtype), params)


def spread(params: Variables, seed: int) -> Variables:
    """Float32 weights to train, which round to the same bfloat16 values as `params`."""
    return _map_matrices(lambda weight: _jittered(nearest(weight, jnp.bfloat16), seed), params)


def cast(params: Variables, dtype: str) -> Variables:
    """`params` with matrices in `dtype`. One between two bfloat16 values takes the nearer one more often.

    That keeps a small fine-tuning or a merged adapter, on average. The same weights always give the same
    result, on any mesh.
    """

    def convert(weight: Array) -> Array:
        narrows = weight.dtype == jnp.float32 and dtype == "bfloat16"
        return (_jittered(weight, 0) if narrows else weight).astype(dtype)

    return _map_matrices(convert, params)


def _map_matrices(function: Callable[[Array], Array], params: Variables) -> Variables:
    """One weight at a time, so that a device needs room for the temporaries of one."""

    def apply(path: tuple, weight: Array) -> Array:
        if not is_matrix(path):
            return weight.astype(jnp.float32)
        return jax.jit(function, out_shardings=weight.sharding)(weight).block_until_ready()

    return jax.tree.map_with_path(apply, params)


def _jittered(weight: Array, seed: int) -> Array:
    """Moves each float32 weight by less than half a cell, counted in its own last bits."""
    bits = jax.lax.bitcast_convert_type(weight, jnp.uint32)
    # The sum gives each matrix, and each model that is trained from another, random numbers of its own.
    key = jax.random.fold_in(jax.random.key(seed), jnp.sum(bits, dtype=jnp.uint32))
    offsets = jnp.maximum(jax.random.bits(key, weight.shape, jnp.uint32) >> 16, 1)  # 0 would be a tie.
    moved = jax.lax.bitcast_convert_type(bits + offsets - _HALF_CELL, jnp.float32)
    return jnp.where(jnp.isfinite(weight) & (jnp.abs(weight) > jnp.finfo(jnp.float32).tiny), moved, weight)
