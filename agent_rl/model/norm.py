"""Root-mean-square normalisation."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from agent_rl.model.products import product


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def rms_norm(x: Float[Array, "... W"], scale: Float[Array, " W"], epsilon: float) -> Float[Array, "... W"]:
    return _forward(x, scale, epsilon)[0]


def _forward(x: Array, scale: Array, epsilon: float) -> tuple[Array, tuple[Array, ...]]:
    shrink = jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)
    return x * shrink * scale, (x, shrink, scale)


def _backward(epsilon: float, saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, Array]:
    """Both sums are products with one array. Autodiff's reductions take a tenth of an update on a CPU."""
    x, shrink, scale = saved
    both = cotangent * x
    along = product("...w,w->...", both, scale)[..., None] * shrink**2 / x.shape[-1]
    return (cotangent * scale - x * along) * shrink, product("...,...w->w", shrink[..., 0], both)


rms_norm.defvjp(_forward, _backward)
