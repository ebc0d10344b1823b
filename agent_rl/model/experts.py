"""A mixture of experts that drops no token.

Each device sorts its own tokens by expert, and multiplies each group by its expert's matrices. Those are
split like a plain MLP's, so all devices have the same work however unevenly the router chooses.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from agent_rl.model.sharding import BATCH, device_kind

_OUTER = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


class _Groups(NamedTuple):
    """How rows fall to experts: by their number for each expert, or else in tiles that each have one."""

    sizes: Int[Array, " experts"]
    owners: Int[Array, " tiles"] | None


def has_ragged_product() -> bool:
    """Elsewhere, `ragged_dot` may multiply every row by every expert."""
    return device_kind(jax.sharding.get_abstract_mesh()).startswith("TPU")


def mixture(
    x: Float[Array, "P N width"],
    chosen: Int[Array, "P N active"],
    shares: Float[Array, "P N active"],
    kernels: Sequence[Array],
    activation: Callable[[Array], Array],
    dtype: DTypeLike,
) -> Float[Array, "P N width"]:
    """The sum of the chosen experts' gated MLPs, weighted by `shares`. `kernels` are gate, up and down."""

    def on_device(x: Array, chosen: Array, shares: Array, gate: Array, up: Array, down: Array) -> Array:
        groups, assignments = _sort(chosen.ravel(), len(gate))
        tokens, flat = assignments // chosen.shape[-1], x.reshape(-1, x.shape[-1])
        multiply = functools.partial(_grouped, groups=groups, dtype=jnp.dtype(dtype))
        rows = flat.at[tokens].get(mode="fill", fill_value=0)
        weights = shares.ravel().at[assignments].get(mode="fill", fill_value=0)[:, None]
        rows = multiply(activation(multiply(rows, gate)) * multiply(rows, up) * weights, down)
        return jnp.zeros(flat.shape).at[tokens].add(rows, mode="drop").reshape(1, *x.shape)

    if jax.sharding.get_abstract_mesh().empty:
        return on_device(x, chosen, shares, *kernels)[0]
    specs = (*[P(BATCH)] * 3, *[P(None, None, "tensor")] * 2, P(None, "tensor"))
    mapped = jax.shard_map(on_device, in_specs=specs, out_specs=P("tensor", BATCH), check_vma=False)
    return mapped(x, chosen, shares, *kernels).sum(axis=0)


def _sort(chosen: Int[Array, " assignments"], experts: int) -> tuple[_Groups, Int[Array, " rows"]]:
    """The groups, and the assignment in each of their rows. Padding has one past the last."""
    count, order, sizes = len(chosen), jnp.argsort(chosen), jnp.bincount(chosen, length=experts)
    if has_ragged_product():
        return _Groups(sizes, None), order
    # Each expert's rows are padded to whole tiles, which at most doubles the rows.
    size = 1 << max(0, (count // experts).bit_length() - 1)
    tiles = -(-sizes // size)
    most = (count + min(count, experts) * (size - 1)) // size
    owners = jnp.repeat(jnp.arange(experts), tiles, total_repeat_length=most)
    shifts = (jnp.cumsum(tiles) - tiles) * size - (jnp.cumsum(sizes) - sizes)
    rows = jnp.arange(count) + shifts[chosen[order]]
    return _Groups(sizes, owners), jnp.full(most * size, count).at[rows].set(order)


def _options(dtype: DTypeLike) -> dict[str, Any]:
    return {"precision": "highest" if dtype == jnp.float32 else None, "preferred_element_type": jnp.float32}


def _product(x: Array, kernel: Array, groups: _Groups, dtype: DTypeLike, transposed: bool = False) -> Array:
    x = x.astype(dtype)
    if groups.owners is None:
        kernel = kernel.astype(dtype)
        return jax.lax.ragged_dot(x, kernel.mT if transposed else kernel, groups.sizes, **_options(dtype))
    own = kernel.at[groups.owners].get(mode="promise_in_bounds")
    own = own.view(dtype) if own.dtype == jnp.uint16 else own.astype(dtype)
    subscripts = "tro,tio->tri" if transposed else "tri,tio->tro"
    tiles = jnp.einsum(subscripts, x.reshape(len(own), -1, x.shape[-1]), own, **_options(dtype))
    return tiles.reshape(len(x), -1)


# As in `matmul`, both backward products take their operands in the compute type.
@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _grouped(x: Array, kernel: Array, groups: _Groups, dtype: DTypeLike) -> Array:
    return _product(x, kernel, groups, dtype)


def _forward(x: Array, kernel: Array, groups: _Groups, dtype: DTypeLike) -> tuple[Array, tuple]:
    return _product(x, kernel, groups, dtype), (x.astype(dtype), kernel, groups)


def _backward(dtype: DTypeLike, saved: tuple, cotangent: Array) -> tuple[Array, Array, None]:
    (x, kernel, groups), cotangent = saved, cotangent.astype(dtype)
    if groups.owners is None:
        d_kernel = jax.lax.ragged_dot_general(x, cotangent, groups.sizes, _OUTER, **_options(dtype))
    else:
        left, right = (one.reshape(len(groups.owners), -1, one.shape[-1]) for one in (x, cotangent))
        outer = jnp.einsum("tri,tro->tio", left, right, **_options(dtype))
        d_kernel = jax.ops.segment_sum(outer, groups.owners, len(kernel), indices_are_sorted=True)
    return _product(cotangent, kernel, groups, dtype, transposed=True), d_kernel.astype(kernel.dtype), None


_grouped.defvjp(_forward, _backward)
