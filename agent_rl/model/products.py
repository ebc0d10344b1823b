"""Matrix products in the compute type."""

import functools
import pathlib

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from agent_rl import runtime
from agent_rl.model.sharding import on_cpu

_CUBLAS_ONLY = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
model_jit = functools.partial(jax.jit, compiler_options=_CUBLAS_ONLY if runtime.has_cuda() else None)
"""`jax.jit` for a program that runs the model. On a GPU, it leaves every product to cuBLAS.

cuBLAS reads a layer's matrix in its stack. XLA's own kernels and its merged products need a copy, which takes
a quarter of a decode step with jax 0.11. `XLA_FLAGS` would come too late in a process that has used JAX.
"""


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


def summed_over_rows(a: Float[Array, "... N I"], b: Float[Array, "... N O"]) -> Float[Array, "... I O"]:
    """`a.mT @ b` in the type of `b`, with a float32 result. It is the gradient of a product's right operand.

    A CPU's fast library cannot sum over the rows of its left operand, so the narrower one is transposed.
    """
    a = a.astype(b.dtype)
    if not on_cpu():
        return _dot(a, b, (a.ndim - 2, b.ndim - 2), b.dtype)
    if a.shape[-1] > b.shape[-1]:
        return _pinned(summed_over_rows(b, a)).mT
    return _dot(_pinned(a.mT), b, (a.ndim - 1, b.ndim - 2), b.dtype)


def _pinned(x: Array) -> Array:
    """Keeps a CPU's compiler from folding a transposition into the product next to it."""
    return jax.lax.optimization_barrier(x) if on_cpu() else x


def few_rows_product(x: Float[Array, "... I"], w: Float[Array, "O I"]) -> Float[Array, "... O"]:
    """`x @ w.T` for a small `x`. A CPU repacks a product's right operand, so `w` goes on the left."""
    flat = x.reshape(-1, x.shape[-1])
    return _pinned(_dot(w, flat, (1, 1), w.dtype)).T.reshape(*x.shape[:-1], -1)


def _dot(a: Array, b: Array, axes: tuple[int, int], dtype: DTypeLike) -> Array:
    """Contracts `axes` of two matrices, or of two equal stacks of them."""
    # Accelerators would otherwise round float32 operands to fewer bits.
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None
    contraction = ((axes[:1], axes[1:]), (tuple(range(a.ndim - 2)),) * 2)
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
    d_x, d_w = _dot(cotangent, w, (1, 1), dtype), summed_over_rows(x, cotangent.astype(dtype))
    return d_x.astype(like_x.dtype), d_w.astype(w.dtype)


_matmul.defvjp(_forward, _backward)
