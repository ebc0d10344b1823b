"""Matrix products in the compute type."""

import functools
import pathlib

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def default_dtype() -> str:
    """bfloat16 where the hardware has instructions for it. Elsewhere it is slower than float32."""
    if jax.default_backend() != "cpu":
        return "bfloat16"
    try:
        flags = pathlib.Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return "float32"
    return "bfloat16" if {"amx_bf16", "avx512_bf16"}.intersection(flags) else "float32"


def storage_dtype(dtype: str, mesh: Mesh) -> str:
    """For an array that programs slice. XLA's CPU backend would first widen all of a bfloat16 one, so there
    it holds the bare bits, and each slice is viewed as bfloat16."""
    return "uint16" if dtype == "bfloat16" and mesh.devices.flat[0].platform == "cpu" else dtype


def matmul(x: Float[Array, "... I"], w: Float[Array, "I O"], dtype: DTypeLike) -> Float[Array, "... O"]:
    """`x @ w` with operands rounded to `dtype` and a float32 result, in the backward pass too."""
    return _matmul(x.reshape(-1, x.shape[-1]), w, jnp.dtype(dtype)).reshape(*x.shape[:-1], w.shape[1])


def product(subscripts: str, a: Array, b: Array) -> Array:
    """A float32 `einsum` of operands in the type of `b`, for code that needs no automatic gradient."""
    return jnp.einsum(
        subscripts, a.astype(b.dtype), b, precision="highest", preferred_element_type=jnp.float32
    )


def vocabulary_product(
    states: Float[Array, "... W"], embedding: Float[Array, "V W"]
) -> Float[Array, "... V"]:
    """The logits of a few states. A CPU repacks a product's right operand, so the embedding goes left."""
    flat = states.reshape(-1, states.shape[-1])
    return _dot(embedding, flat, (1, 1), embedding.dtype).T.reshape(*states.shape[:-1], -1)


def _dot(a: Array, b: Array, axes: tuple[int, int], dtype: DTypeLike) -> Array:
    # Accelerators would otherwise round float32 operands to fewer bits.
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None
    contraction = ((axes[:1], axes[1:]), ((), ()))
    return jax.lax.dot_general(a.astype(dtype), b.astype(dtype), contraction, precision, jnp.float32)


# Left to autodiff, the float32 cotangent would turn both backward products into float32 ones.
@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: Array, w: Array, dtype: DTypeLike) -> Array:
    return _dot(x, w, (1, 0), dtype)


def _forward(x: Array, w: Array, dtype: DTypeLike) -> tuple[Array, tuple[Array, ...]]:
    # The empty array carries the type that x's gradient must have.
    return _dot(x, w, (1, 0), dtype), (x.astype(dtype), w, jnp.zeros(0, x.dtype))


def _backward(dtype: DTypeLike, saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, Array]:
    x, w, like_x = saved
    return _dot(cotangent, w, (1, 1), dtype).astype(like_x.dtype), _dot(x, cotangent, (0, 0), dtype).astype(
        w.dtype
    )


_matmul.defvjp(_forward, _backward)
